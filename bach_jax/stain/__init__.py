"""Stain normalization: a fit of a few parameters per image, and a per-pixel function."""
