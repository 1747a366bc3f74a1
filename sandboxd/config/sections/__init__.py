"""The schema: one module for each table of the config."""
