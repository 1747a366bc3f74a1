"""The gRPC API: generated code, and conversion to and from its messages."""
