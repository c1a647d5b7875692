"""Encoders, which compute features from pixels."""
