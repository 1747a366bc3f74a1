"""The seccomp filter, and the syscalls that it sends to the daemon."""
