"""Confidence intervals with patients as the independent units."""
