"""What a supervisor also does for a sandbox without namespaces, in their place.

Landlock does not cover a file's mode, owner or times, cannot leave out part of a directory or of
/proc, and knows no addresses. So the supervisor makes those syscalls too, from its own copy of
their arguments. Paths are the machine's, since the tracer has translated them.
"""
