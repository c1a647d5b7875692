"""Convolutions, matrix products and pools, with the fastest kernel for each platform."""
