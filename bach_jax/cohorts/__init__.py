"""Reads samples, labels and patients from directories and tables, and splits them."""
