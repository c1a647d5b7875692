"""Helpers that several tests share, and the scripts that write the reference outputs."""
