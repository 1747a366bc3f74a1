"""Enough gRPC for `sandboxd run`, where importing grpcio and protobuf would be most of the time.

It uses the daemon's one socket and service. Only the standard library's cheap modules belong here.
"""
