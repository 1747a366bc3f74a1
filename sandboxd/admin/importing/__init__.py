"""Brings MCP servers under sandboxd: from a command line, or from a host's config."""
