"""Builds the sandbox's root: an empty tmpfs, with the spec's bind mounts on it."""

from __future__ import annotations

import errno
import os
import stat

from . import identity, linux
from .spec import Bind, LaunchSpec, User

LAYERS = "/.layers"  # where the change sets are, for as long as overlays are being mounted

_PAGE = os.sysconf("SC_PAGESIZE")
_INERT = linux.MS_NOSUID | linux.MS_NODEV
_ATTRIBUTES = {
    "read": linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_RDONLY,
    "write": linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV,
    "supervised": linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV,
    # A device can be written through a read-only mount, but its mode and times cannot.
    "device": linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_RDONLY,
}


def copy_host_trees(spec: LaunchSpec) -> dict[int, int]:
    """Detached mounts, by the index of their bind."""
    trees: dict[int, int] = {}
    try:
        for index, bind in enumerate(spec["binds"]):
            if bind["origin"] == "host":
                trees[index] = _copy(bind["source"], bind)
                _map_owner(trees[index], bind, spec["user"])
    except OSError:
        for tree in trees.values():
            os.close(tree)
        raise
    return trees


def build_root(spec: LaunchSpec, trees: dict[int, int]) -> None:
    linux.mount(None, b"/", linux.MS_REC | linux.MS_PRIVATE)
    _enter_empty_root(spec)
    # Before any bind is attached, so that no name is ever made in one of the machine's directories.
    _make_mount_points(spec)
    binds = spec["binds"]
    for index, bind in enumerate(binds):
        if bind["origin"] == "blank":
            trees[index] = _copy("." + bind["target"], bind, check=False)
    for index, bind in enumerate(binds):
        _attach(trees[index] if index in trees else _copy("." + bind["target"], bind), bind)
        if bind["overlay"]:
            _mount_overlay(bind)
    if binds[0]["target"] == LAYERS:
        linux.umount2(b"." + LAYERS.encode(), linux.MNT_DETACH)
        os.rmdir("." + binds.pop(0)["target"])
    # The kernel gives a new /proc only to one who can still see the old.
    linux.mount(b"proc", b"proc", _INERT | linux.MS_NOEXEC)
    linux.mount(b"devpts", b"dev/pts", linux.MS_NOSUID | linux.MS_NOEXEC, b"ptmxmode=0666,max=64")
    _pivot()


def _enter_empty_root(spec: LaunchSpec) -> None:
    """One tmpfs holds the root and the scratch space, which gets its whole limit besides."""
    room = spec["scratch_bytes"]
    size = room + sum(-(-len(content) // _PAGE) * _PAGE for content in spec["files"].values())
    names = sum(len(spec[kind]) for kind in ("directories", "links", "files", "binds"))
    options = b"mode=0755,size=%d,nr_inodes=%d" % (size, names + 1024 + room // 1024)
    # Any directory that every machine has will do: the machine's trees are already copied.
    linux.mount(b"tmpfs", b"/dev", _INERT, options)
    os.chdir("/dev")


def _make_mount_points(spec: LaunchSpec) -> None:
    for directory in spec["directories"]:
        os.mkdir("." + directory)
    for path, content in spec["files"].items():
        linux.write_file("." + path, content, os.O_CREAT | os.O_EXCL)
    for bind in spec["binds"]:
        is_made = stat.S_ISDIR(bind["mode"]) or bind["target"] in spec["files"]
        if bind["origin"] != "same" and not is_made:
            os.mknod("." + bind["target"], stat.S_IFREG)
    # Last, so that nothing above can lead through one.
    for path, destination in spec["links"].items():
        os.symlink(destination, "." + path)


def _copy(path: str, bind: Bind, check: bool = True) -> int:
    fd = _open(path, bind["identity"] if check else None)
    try:
        tree = linux.open_tree(fd)
    finally:
        os.close(fd)
    linux.mount_setattr(tree, _ATTRIBUTES["read" if bind["overlay"] else bind["access"]])
    return tree


def _map_owner(tree: int, bind: Bind, user: User) -> None:
    if bind["owner"] is None:
        return
    idmap = identity.idmap(bind["owner"], user["host_uid"], user["host_gid"])
    try:
        linux.mount_setattr(tree, linux.MOUNT_ATTR_IDMAP, idmap=idmap)
    except OSError as error:
        # Unmapped, the tool reads what anyone may. Its writes would belong to the wrong user.
        if bind["access"] != "read":
            cause = "a root daemon needs idmapped mounts to grant writes, and these files have none"
            raise OSError(errno.EOPNOTSUPP, cause, bind["source"]) from error


def _attach(tree: int, bind: Bind) -> None:
    # A mask must land on the very file that the daemon meant to hide.
    target = _open("." + bind["target"], bind["identity"] if bind["origin"] == "blank" else None)
    linux.move_mount(tree, target)
    os.close(target)
    os.close(tree)


def _mount_overlay(bind: Bind) -> None:
    fd = _open("." + bind["target"], bind["identity"])
    tree = b"/proc/self/fd/%d" % fd  # a name that needs no escaping
    try:
        linux.mount(b"overlay", tree, _INERT, bind["overlay"].encode() + tree)
    except OSError as error:
        cause = "cannot be overlaid; sandboxd's state must be on a local file system with xattrs"
        raise OSError(errno.EOPNOTSUPP, f"{cause} ({error.strerror})", bind["source"]) from None
    os.close(fd)


def _open(path: str, expected: tuple[int, int] | None) -> int:
    try:
        fd = linux.open_path(path)
    except OSError as error:
        code = errno.ESTALE if error.errno in (errno.ENOENT, errno.ELOOP) else errno.EOPNOTSUPP
        raise OSError(code, error.strerror, path.lstrip(".")) from None
    if expected is not None:
        found = os.fstat(fd)
        if (found.st_dev, found.st_ino) != expected:
            os.close(fd)
            raise OSError(errno.ESTALE, "replaced while the sandbox was built", path.lstrip("."))
    return fd


def _pivot() -> None:
    # The old root ends up on top of the new one, from where it is detached.
    linux.syscall("pivot_root", b".", b".")
    linux.umount2(b".", linux.MNT_DETACH)
    os.chdir("/")
    linux.mount_setattr(linux.AT_FDCWD, linux.MOUNT_ATTR_RDONLY, flags=0)
