"""The run directory: its manifest and weights, packed models, resuming and migrations."""
