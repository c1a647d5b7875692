"""Errors, files, downloads, the disk cache, progress and signals."""
