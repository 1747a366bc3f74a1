"""Parses what users and tools write: units, host patterns, placeholders and arguments. No I/O."""
