"""Runs a call that has an idempotency key only once."""
