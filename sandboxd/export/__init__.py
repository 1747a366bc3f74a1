"""Sends the audit record elsewhere. It runs in a process of its own, so that no call waits."""
