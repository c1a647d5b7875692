"""Encodes images into features, stores them, and reads feature files."""
