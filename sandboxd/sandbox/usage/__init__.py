"""Measures what a sandbox uses, and enforces its limits."""
