"""Adds a profile's read, write and overlay grants to the mount table."""

import os
from collections.abc import Collection, Iterable

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot, Resolved
from sandboxd.sandbox.mounts.table import Access, Entry, MountTable
from sandboxd.sandbox.mounts.writable import Writable
from sandboxd.sandbox.spec import Mount

# The sandbox has its own, and the machine's would undo a namespace.
RESERVED = ("/proc", "/dev", "/scratch")
# Granting these to a root daemon's tool must not give it what only root may read.
SYSTEM = ("/usr", "/etc", "/sys", "/boot")


def grant(
    table: MountTable,
    profile: Profile,
    host_fs: HostSnapshot,
    writable: Writable,
    taken: Collection[str],
) -> None:
    """`taken` are the paths where the sandbox has files of its own."""
    kinds: dict[Access, Iterable[str]] = {
        "read": profile.read,
        "write": profile.write,
        "overlay": profile.overlay,  # last: holding writes back is the narrower wish
    }
    for access, paths in kinds.items():
        for path in paths:
            found = host_fs.resolve(path)
            if problem := _problem(found, access, writable, taken):
                raise RequestError(f"cannot grant {path} ({access}): {problem}")
            table.links |= found.links
            as_owner = access != "read" or not any(is_within(found.path, s) for s in SYSTEM)
            _add(table, host_fs, found.path, access, f"granted by `{access}`", as_owner, taken)


def show(table: MountTable, found: Resolved, why: str, as_owner: bool = False) -> None:
    """Adds something that programs need, read-only, unless a grant covers it."""
    if found.info and not any(is_within(found.path, reserved) for reserved in RESERVED):
        table.links |= found.links
        if not table.shows(found.path):
            table.add(Entry(found.path, "read", why, found.info, found.path, as_owner))


def mount(table: MountTable, wanted: Mount, host_fs: HostSnapshot) -> None:
    found = host_fs.resolve(wanted.source)
    if found.info is None:
        raise RequestError(f"{wanted.source} does not exist")
    access: Access = "write" if wanted.writable else "read"
    table.add(Entry(wanted.target, access, "kept by sandboxd", found.info, found.path, True))


def _problem(
    found: Resolved, access: Access, writable: Writable, taken: Collection[str]
) -> str | None:
    if found.info is None:
        return "it does not exist, or this user cannot reach it; create it, or remove the grant"
    if own := next((one for one in (*RESERVED, *taken) if is_within(found.path, one)), None):
        return f"the sandbox has its own {own}"
    if writable.has_planted_link(found):
        return f"a link that a tool could have made leads to {found.path}; grant that path instead"
    if access == "overlay" and not os.path.isdir(found.path):
        return "only a directory can be overlaid"
    return None


def _add(
    table: MountTable,
    host_fs: HostSnapshot,
    path: str,
    access: Access,
    why: str,
    as_owner: bool,
    taken: Collection[str],
) -> None:
    """A directory such as / or /etc is granted child by child, around the sandbox's own files."""
    info = host_fs.lstat(path)
    if info is None or path in RESERVED or path in taken:
        return
    if link := host_fs.resolve(path).links.get(path):
        table.links[path] = link
    elif any(is_within(own, path) for own in (*RESERVED, *taken)):
        for name in host_fs.listing(path):
            child = os.path.join(path, name)
            _add(table, host_fs, child, access, why, access != "read", taken)
    else:
        table.add(Entry(path, access, why, info, path, as_owner, granted=True))
