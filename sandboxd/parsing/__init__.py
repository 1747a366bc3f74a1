"""Parses what users and tools write: units, hostnames, placeholders and arguments. No I/O."""
