"""The audit record: writing, reading and verifying it, and keeping secrets out of it."""
