"""Confines. Runs in an interpreter of its own, on the standard library alone."""
