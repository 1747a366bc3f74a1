"""Explains, compares, tests and learns profiles."""
