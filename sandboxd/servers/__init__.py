"""Unmodified stdio MCP servers, each run in a sandbox with sandboxd as its client."""
