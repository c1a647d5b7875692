"""Reads images, slides, annotations and tables."""
