"""Sandboxes: what they see, how they are built and parked, and what they use."""
