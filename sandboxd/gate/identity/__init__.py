"""Identifies callers, by name, bearer token or OAuth."""
