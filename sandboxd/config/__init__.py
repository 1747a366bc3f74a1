"""Loads the config and the ceiling, and turns their tables into policy."""
