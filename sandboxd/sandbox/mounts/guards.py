"""What stays hidden or read-only, whatever is granted."""

import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy.profile import Profile
from sandboxd.policy.sensitive_paths import RUNTIME_SETTINGS, credential_stores, private_entry
from sandboxd.sandbox.mounts import supervision
from sandboxd.sandbox.mounts.grants import SYSTEM
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot, Resolved
from sandboxd.sandbox.mounts.protected import Protected as Protected
from sandboxd.sandbox.mounts.runtimes import interpreter_of
from sandboxd.sandbox.mounts.table import Entry, MountTable

MAX_PRIVATE_ENTRIES = 900  # each takes a mount, and a descriptor while the sandbox is built

_PRIVATE, _TRUSTED = "private, and so hidden unless named", "what sandboxd runs or trusts"


def hide_private_entries(
    table: MountTable, profile: Profile, home: str, host_fs: HostSnapshot
) -> None:
    """Of each home directory that is granted. A runtime beneath one is mounted afterwards."""
    named = named_paths(profile, host_fs)
    homes = _homes(home, table) if named else set()
    if table.shows(everyone := os.path.realpath("/home")):
        homes |= {f"{everyone}/{name}" for name in host_fs.listing(everyone)}
    for one in sorted(
        filter(table.shows, {host_fs.resolve(one).path for one in host_fs.everywhere(homes)})
    ):
        paths = [p for name in host_fs.listing(one) if (p := private_entry(f"{one}/{name}", one))]
        if len(paths) > MAX_PRIVATE_ENTRIES:
            raise RequestError(
                f"{one} has over {MAX_PRIVATE_ENTRIES} dot-entries, too many to hide; "
                "remove some, or grant directories beneath it"
            )
        for found in map(host_fs.resolve, paths):
            # A link is followed, unless it leads to the system or into a narrower grant.
            around = [grant for grant in named if is_within(found.path, grant)]
            in_system = any(is_within(found.path, tree) for tree in (*SYSTEM, "/nix", "/dev"))
            if is_within(one, found.path) or (in_system and not is_within(found.path, one)):
                continue
            if found.info and around and all(is_within(one, grant) for grant in around):
                hide(table, host_fs, found, _PRIVATE)


def hide_runtime_settings(
    table: MountTable, roots: Iterable[str], profile: Profile, home: str, host_fs: HostSnapshot
) -> None:
    named = named_paths(profile, host_fs)
    roots = sorted(roots)
    for root in roots[:]:  # conda, pyenv and rbenv keep further installations inside
        for group in ("envs", "versions"):
            if host_fs.listing(root).get(group):
                roots += [f"{root}/{group}/{name}" for name in host_fs.listing(f"{root}/{group}")]
    for root in roots:
        outer = table.at(root)
        if outer and outer.access in ("write", "overlay") and not is_within(home, outer.target):
            continue  # a project's own environment, which a mask would make impossible to remove
        for name, content in RUNTIME_SETTINGS.items():
            if name.partition("/")[0] in host_fs.listing(root):
                found = host_fs.resolve(f"{root}/{name}")
                if found.path not in named and is_within(found.path, root):
                    hide(table, host_fs, found, _PRIVATE, content=content)


def guard(table: MountTable, profile: Profile, protected: Protected, host_fs: HostSnapshot) -> None:
    named = named_paths(profile, host_fs)
    if profile.write:
        for path in host_fs.everywhere([*protected.read_only, *_programs(protected, host_fs)]):
            _make_read_only(table, host_fs, path, wholly=True)
        # A mask on the config alone would come off when an editor replaces the file.
        for path in host_fs.everywhere(protected.config_directories):
            _make_read_only(table, host_fs, path)
    if named or any(is_within(path, protected.home) for path in table.entries):
        private = (*protected.hidden_unless_named, *_credentials(protected.home, table))
        for path in host_fs.everywhere(private):
            if (found := host_fs.resolve(path)).path not in named:
                hide(table, host_fs, found, _PRIVATE)
    # Each path that is looked at is checked again on every call, so skip those that can't show.
    hidden = [path for path in protected.hidden if named or _touches(table, os.path.realpath(path))]
    for paths, why in (
        (hidden, "hidden from every sandbox"),
        (profile.deny_paths, "hidden by `deny_paths`"),
    ):
        for found in map(host_fs.resolve, host_fs.everywhere(paths)):
            hide(table, host_fs, found, why, wholly=True)


def seal(table: MountTable, profile: Profile, host_fs: HostSnapshot) -> None:
    """Once all masks are in the table: leaves no way around them."""
    for directory in sorted(_unguardable(table, host_fs)):
        hide(table, host_fs, host_fs.resolve(directory), "closed by its mode", wholly=True)
    if not supervision.is_needed(profile, host_fs):  # a supervisor refuses such renames
        _pin_ancestors(table, host_fs)


def missing_directories(table: MountTable, protected: Protected, host_fs: HostSnapshot) -> set[str]:
    """What must be made before it can be guarded: a mount needs something to cover."""
    paths = host_fs.everywhere(protected.trusted_directories)
    return {gap for path in paths if (gap := _gap(path, table, host_fs))}


def refuse_missing_files(table: MountTable, protected: Protected, host_fs: HostSnapshot) -> None:
    for path in host_fs.everywhere(protected.trusted_files):
        if _gap(path, table, host_fs):
            raise RequestError(
                f"the tool could create {path}, which does not exist and which sandboxd would "
                "trust; create it, take it out of the config, or grant `write` on less"
            )


def _gap(path: str, table: MountTable, host_fs: HostSnapshot) -> str | None:
    """The first name on the way to `path` that is missing, if the tool could create it."""
    found = host_fs.resolve(path)
    if found.info or table.access(found.path) != "write":
        return None
    gap = found.path
    while not (parent := host_fs.lstat(directory := os.path.dirname(gap))):
        gap = directory
    may_write = parent.st_uid == os.geteuid() or os.access(directory, os.W_OK)
    return gap if may_write and not os.statvfs(directory).f_flag & os.ST_RDONLY else None


def _programs(protected: Protected, host_fs: HostSnapshot) -> Iterator[str]:
    """The files that secrets' commands name, their interpreters, and the venvs of both."""
    for program in protected.programs:
        for path in (program, interpreter_of(host_fs.head(program)) or ""):
            info = host_fs.resolve(path).info if path.startswith("/") else None
            if path.startswith("/") and not (info and stat.S_ISDIR(info.st_mode)):
                yield path
                if host_fs.head(f"{(venv := os.path.dirname(os.path.dirname(path)))}/pyvenv.cfg"):
                    yield from (f"{venv}/{part}" for part in ("pyvenv.cfg", "bin", "lib"))


def named_paths(profile: Profile, host_fs: HostSnapshot) -> set[str]:
    return {host_fs.resolve(p).path for p in (*profile.read, *profile.write, *profile.overlay)}


def _touches(table: MountTable, path: str) -> bool:
    return bool(table.at(path) or table.beneath(path))


def _unguardable(table: MountTable, host_fs: HostSnapshot) -> Iterator[str]:
    """Directories in which a guard may be needed, and cannot be put."""
    for directory in host_fs.closed:
        # One call could close it to hide its contents from us, and the next open it again.
        info = host_fs.lstat(directory)
        if info and info.st_uid == os.geteuid() and table.access(directory) in ("write", "overlay"):
            yield directory
    # A root daemon sees into directories that its sandbox cannot enter.
    guarded = [e.target for e in table.entries.values() if not e.source and os.geteuid() == 0]
    for directory in {parent for target in guarded for parent in ancestors(target)}:
        outer, info = table.at(directory), host_fs.lstat(directory)
        own = outer and info and outer.as_owner and info.st_uid == outer.info.st_uid
        if outer and info and not (own or info.st_mode & stat.S_IXOTH):
            yield directory


def hide(
    table: MountTable,
    host_fs: HostSnapshot,
    found: Resolved,
    why: str,
    wholly: bool = False,
    content: bytes | None = None,
) -> None:
    _pin_links(table, host_fs, found, why)
    for target in table.beneath(found.path) if wholly else [found.path]:
        table.entries.pop(target, None)
    if found.info and table.shows(found.path):
        host_fs.stamp(found.path)
        content = content if stat.S_ISREG(found.info.st_mode) else None
        table.add(Entry(found.path, "hidden", why, found.info, final=wholly, content=content))


def _make_read_only(
    table: MountTable,
    host_fs: HostSnapshot,
    path: str,
    wholly: bool = False,
) -> None:
    found = host_fs.resolve(path)
    _pin_links(table, host_fs, found, _TRUSTED)
    for target in (found.path, *(table.beneath(found.path) if wholly else ())):
        entry, info = table.at(target), host_fs.lstat(target)
        if entry and info and entry.access == "write":
            source = entry.source if entry.target == target else None
            table.add(Entry(target, "read", _TRUSTED, info, source, entry.as_owner, final=True))


def _pin_links(table: MountTable, host_fs: HostSnapshot, found: Resolved, why: str) -> None:
    """A link on the way to a guarded file could otherwise be turned to another."""
    for link in found.links:
        if table.access(link) == "write" and (info := host_fs.lstat(link)):
            table.add(Entry(link, "read", why, info))


def _pin_ancestors(table: MountTable, host_fs: HostSnapshot) -> None:
    """A mount point can't be renamed. Without this, a guarded file could be moved aside."""
    for target in list(table.entries):
        for parent in ancestors(target):
            outer = table.at(parent)
            movable = outer and outer.access == "write" and outer.target != parent
            if outer and movable and (info := host_fs.lstat(parent)):
                table.add(Entry(parent, "write", outer.why, info))


def _homes(home: str, table: MountTable) -> set[str]:
    homes = {home}
    for uid in {os.geteuid(), *(e.info.st_uid for e in table.entries.values() if e.as_owner)}:
        with suppress(KeyError):
            homes.add(pwd.getpwuid(uid).pw_dir)
    return homes


def _credentials(home: str, table: MountTable) -> list[str]:
    return sorted({store for one in _homes(home, table) for store in credential_stores(one)})
