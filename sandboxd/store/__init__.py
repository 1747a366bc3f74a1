"""What the daemon keeps, in SQLite."""
