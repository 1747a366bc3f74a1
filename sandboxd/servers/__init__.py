"""sandboxd as the client of unmodified MCP servers: stdio ones in sandboxes, and remote ones."""
