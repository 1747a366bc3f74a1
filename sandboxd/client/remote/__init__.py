"""Calls a daemon on another machine, over TCP with TLS."""
