"""Cohorts that are prepared for training, and the sampling of crops from them."""
