"""Templates: import once inside a sandbox, then fork a sandbox inside it for each call."""
