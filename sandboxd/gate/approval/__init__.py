"""Asks the user before a call or a server start."""
