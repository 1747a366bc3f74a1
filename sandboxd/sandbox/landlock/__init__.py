"""The back end without namespaces: Landlock, seccomp, a tracer and a supervisor."""
