"""Runs each MCP tool call in a fresh Linux sandbox."""
