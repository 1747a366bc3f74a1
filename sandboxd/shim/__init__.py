"""The MCP server that MCP hosts talk to. It relays to the daemon over gRPC."""
