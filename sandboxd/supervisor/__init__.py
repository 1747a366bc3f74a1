"""Makes a sandbox's changes to the directories that it may write, and holds back auto-run files.

Mounts cannot guard a name that does not exist yet, and Landlock cannot deny one name in a
directory. So Landlock denies the tool every change under a `write` grant, and seccomp sends the
syscalls that would make one to a supervisor process (see seccomp_unotify(2)). The supervisor
copies the arguments, decides, and makes the change itself. A tool that swaps a path after it was
read gains nothing: whatever the supervisor lets continue still meets Landlock.

It runs in an interpreter of its own. Start reading at `operations.py`.
"""
