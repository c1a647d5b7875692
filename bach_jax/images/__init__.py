"""ROIs and slides: reading crops, tiling, tissue detection and image measurements."""
