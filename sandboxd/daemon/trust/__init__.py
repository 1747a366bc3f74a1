"""Applies the decisions of `policy/` to calls, and keeps what they need remembered."""
