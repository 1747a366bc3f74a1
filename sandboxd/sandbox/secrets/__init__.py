"""Finds the secrets in a project, and what `deny_paths` matches, and hides them."""
