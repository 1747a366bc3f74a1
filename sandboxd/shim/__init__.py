"""The MCP server that hosts talk to. It knows only the wire."""
