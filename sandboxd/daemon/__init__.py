"""The gRPC service, the path of one call, start and stop."""
