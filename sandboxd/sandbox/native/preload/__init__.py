"""Templates: import once inside a sandbox, then resume that memory image in each call's own."""
