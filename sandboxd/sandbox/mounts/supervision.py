"""Which of a sandbox's directories are changed only through the supervisor."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts.base_system import SCRATCH_SPACES
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.table import MountTable


class Supervision(NamedTuple):
    grants: tuple[str, ...] = ()  # the paths under `write`; none if there is no supervisor
    # The sandbox's own writable directories above a grant. A Landlock rule for one would cover
    # the grant too.
    enclosing: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()  # all else that is mounted within those

    @classmethod
    def of(cls, grants: Collection[str], writable: Iterable[str], others: Iterable[str]) -> Self:
        """`writable` and `others` are the sandbox's mounts that are not write grants."""
        own = set(writable)
        enclosing = own & {parent for grant in grants for parent in ancestors(grant)}
        trees = (*grants, *enclosing)
        inner = (m for m in {*own, *others} - enclosing if any(is_within(m, t) for t in trees))
        return cls(tuple(sorted(grants)), tuple(sorted(enclosing)), tuple(sorted(inner)))

    def covers(self, path: str) -> bool:
        """Of a writable mount: whether the tool itself must be kept from changing it."""
        return path in self.enclosing or any(is_within(path, grant) for grant in self.grants)


def is_needed(profile: Profile, host_fs: HostSnapshot) -> bool:
    """A grant of a single file names it, and has no room for another."""
    return not profile.write_auto_run and any(map(host_fs.is_directory, profile.write))


def plan(
    table: MountTable, profile: Profile, host_fs: HostSnapshot, own: Iterable[str]
) -> Supervision:
    """`own` are further writable directories of the sandbox's.

    This takes a grant's mount out of `table` where an outer one shows the same.
    """
    if not is_needed(profile, host_fs):
        return Supervision()
    named = sorted({host_fs.resolve(path).path for path in profile.write})
    for entry in table.outermost_first():
        outer = table.at(entry.target.rpartition("/")[0])
        # A mount point cannot be replaced by a rename, which is how most programs save.
        if outer and all(e.granted and e.access == "write" for e in (entry, outer)):
            del table.entries[entry.target]
    trees = [one for one in named if host_fs.is_directory(one)]
    grants = tuple(one for one in named if any(is_within(one, tree) for tree in trees))
    rest = [e for e in table.entries.values() if not (e.granted and e.access == "write")]
    writable = (entry.target for entry in rest if entry.access in ("write", "overlay"))
    return Supervision.of(
        grants, [*writable, *own, *SCRATCH_SPACES], (entry.target for entry in rest)
    )
