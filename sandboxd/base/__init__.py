"""What every package may use: errors, the report, paths, SQLite and locks."""
