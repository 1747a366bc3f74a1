"""The process back end: namespaces, Landlock, seccomp and cgroups, through the launcher."""
