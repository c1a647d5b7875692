"""Finds, reads and converts pretrained weights."""
