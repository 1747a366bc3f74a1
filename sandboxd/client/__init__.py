"""The Python API. It talks to the daemon over gRPC, and imports none of its code."""
