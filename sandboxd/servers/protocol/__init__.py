"""The MCP client that talks to a server: transport, JSON-RPC and session."""
