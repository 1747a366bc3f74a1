"""Under a root daemon, makes the granted files the tool's. No engine's API can ask for that.

It runs as a program, since only a process with one thread can enter a mount namespace.
"""

import ctypes
import json
import os
import signal
import sys

from sandboxd.launcher import linux


def _user_namespace(owner: list[int], uid: int, gid: int) -> int:
    """Set on a mount, it makes the owner's files the tool's."""
    if (holder := os.fork()) == 0:
        ctypes.CDLL(None).unshare(linux.CLONE_NEWUSER)
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    try:
        os.waitpid(holder, os.WUNTRACED)
        linux.write_file(f"/proc/{holder}/uid_map", b"%d %d 1" % (owner[0], uid))
        linux.write_file(f"/proc/{holder}/gid_map", b"%d %d 1" % (owner[1], gid))
        return os.open(f"/proc/{holder}/ns/user", os.O_RDONLY)
    finally:
        os.kill(holder, signal.SIGKILL)


def main() -> None:
    namespace, uid, gid, mounts = json.load(sys.stdin)
    maps = [_user_namespace(mount["owner"], uid, gid) for mount in mounts]
    # From here on every path is the image's, so nothing may be imported or opened by name.
    sys.path.clear()
    if ctypes.CDLL(None).setns(namespace, linux.CLONE_NEWNS):
        sys.exit("it may not enter the container's mount namespace")
    # Innermost first: the copy of an outer mount then holds the finished inner ones.
    for mount, idmap in reversed([*zip(mounts, maps, strict=True)]):
        try:
            tree = linux.open_tree(mount["fd"])
            linux.mount_setattr(tree, linux.MOUNT_ATTR_IDMAP, flags=0, idmap=idmap)
            linux.move_mount(tree, mount["fd"])
        except OSError as error:
            # Unmapped, the tool reads what anyone may. Its writes would belong to the wrong user.
            if mount["writable"]:
                sys.exit(f"{mount['target']} cannot have one ({error.strerror})")


if __name__ == "__main__":
    main()
