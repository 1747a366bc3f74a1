"""Remote MCP servers: HTTP, sessions and OAuth. The daemon imports it on first use."""
