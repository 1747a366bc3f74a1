"""Converts a mount table to the bind mounts that an engine can make."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.mounts.plan import MountPlan
from sandboxd.sandbox.mounts.supervision import Supervision
from sandboxd.sandbox.mounts.table import Entry, MountTable

# An image may keep these closed to the tool, and with them every grant beneath.
_HOME = re.compile(r"/root(?=/)|/home/[^/]+(?=/)")

Identity = tuple[int, int]  # a device and an inode


class Bind(NamedTuple):
    target: str
    kind: int  # the file type, as in st_mode
    source: str = ""  # none for a mask or one of the sandbox's own files, until `create_sources`
    identity: Identity | None = None  # what must be at the target once the container runs
    writable: bool = False
    owner: tuple[int, int] | None = None  # under a root daemon, whose files become the tool's


def identity_of(info: os.stat_result) -> Identity:
    return info.st_dev, info.st_ino


def plan(mount_plan: MountPlan) -> tuple[Bind, ...]:
    """Outermost first. Raises RequestError for what no engine can do."""
    table = mount_plan.table
    binds = {bind.target: bind for bind in _from_table(mount_plan)}
    # An engine makes no links, so what a link leads to is mounted in its place as well.
    for link in reversed([link for link in table.links if not table.shows(link)]):
        real = mount_plan.host_fs.resolve(link).path
        for target in [target for target in binds if is_within(target, real)]:
            alias = link + target.removeprefix(real)
            binds[alias] = binds[target]._replace(target=alias)
    for home in {found[0] for found in map(_HOME.match, binds) if found}:
        if not any(is_within(home, target) for target in binds):
            binds[home] = Bind(home, stat.S_IFDIR)
    binds |= {path: Bind(path, stat.S_IFREG) for path in mount_plan.files}
    return tuple(binds[target] for target in sorted(binds))


def supervision(
    mount_plan: MountPlan, binds: Sequence[Bind], volumes: Iterable[str]
) -> Supervision:
    """A grant that is also mounted in the place of a link is supervised there too."""
    if not (named := mount_plan.supervision.grants):
        return mount_plan.supervision
    own = {entry.target for entry in mount_plan.table.entries.values() if not entry.granted}
    granted = [b for b in binds if b.writable and b.target not in own]
    aliases = (b.target for b in granted if b.target != b.source and b.source.startswith(named))
    rest = [bind for bind in binds if bind not in granted]
    writable = [*SCRATCH_SPACES, *(posixpath.normpath(f"/./{path}") for path in volumes)]
    writable += (bind.target for bind in rest if bind.writable)
    return Supervision.of({*named, *aliases}, writable, (bind.target for bind in rest))


def create_sources(binds: Sequence[Bind], files: Mapping[str, bytes], blank: Path) -> list[Bind]:
    """Makes every target's name beneath `blank`, which is the source of those that have none."""
    directories = {bind.target for bind in binds if stat.S_ISDIR(bind.kind)}
    directories |= {parent for bind in binds for parent in ancestors(bind.target)}
    for directory in sorted(directories):
        os.makedirs(f"{blank}{directory}")
        os.chmod(f"{blank}{directory}", 0o755)  # whatever the daemon's umask
    with_sources = []
    for bind in binds:
        path = Path(f"{blank}{bind.target}")
        if bind.target not in directories:
            path.write_bytes(files.get(bind.target, b""))
            path.chmod(0o444 if bind.target in files else 0)
        made = bind._replace(source=str(path), identity=identity_of(path.stat()))
        with_sources.append(bind if bind.source else made)
    return with_sources


def _from_table(mount_plan: MountPlan) -> Iterator[Bind]:
    table, host_fs = mount_plan.table, mount_plan.host_fs
    for entry in table.entries.values():
        _check(entry)
        if entry.access == "hidden":
            yield Bind(entry.target, stat.S_IFMT(entry.info.st_mode))
            continue
        grant, source = _grant_of(table, entry), entry.source or entry.target
        owner = (grant.info.st_uid, grant.info.st_gid) if grant.as_owner else None
        # An engine leaves the mounts beneath a read-only one writable, so each is named.
        for place in {source, *(place for place, _ in host_fs.submounts(source))}:
            target = entry.target + place.removeprefix(source)
            if table.at(target) is entry and (info := host_fs.lstat(place)):
                kind, writable = stat.S_IFMT(info.st_mode), entry.access == "write"
                yield Bind(target, kind, place, identity_of(info), writable, owner)


def _check(entry: Entry) -> None:
    if entry.access == "overlay":
        cause = f"hold back writes to {entry.target} (`overlay`); use `write`"
    elif stat.S_ISLNK(entry.info.st_mode):
        cause = (
            f"guard the link {entry.target}, which leads to a file that is {entry.why}; "
            "put that file in the link's place, or grant less"
        )
    elif is_within(entry.target, "/sys"):
        cause = "show the machine's / or /sys; grant less"
    else:
        return
    raise RequestError(f'a container cannot {cause}, or set backend = "process"')


def _grant_of(table: MountTable, entry: Entry) -> Entry:
    outward = (table.entries.get(path) for path in (entry.target, *ancestors(entry.target)))
    return next(one for one in outward if one and one.source)
