"""The disk cache: private to its owner, limited in size and age, and safe to clear at any time."""
