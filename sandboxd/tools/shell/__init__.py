"""`run_shell` in a sandbox that lasts for a connection, and its background jobs."""
