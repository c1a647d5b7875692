"""Arguments, progress and error messages."""
