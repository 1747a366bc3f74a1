"""Plans the mounts of a sandbox from its grants, runtimes and guards."""
