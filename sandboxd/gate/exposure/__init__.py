"""Tracks private data and untrusted content, to catch a call that could leak data."""
