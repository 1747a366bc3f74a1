"""The gateway: a sandbox's only way out."""
