"""The classifier and its four parts: encoder, fusion, aggregator and head."""
