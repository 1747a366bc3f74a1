"""Everything about a sandbox's files and environment, worked out before it is built."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.paths import Dirs
from sandboxd.launcher.spec import User
from sandboxd.sandbox.mounts import base_system, grants, guards, supervision
from sandboxd.sandbox.mounts.git_settings import IGNORE
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.private_home import PrivateTrees
from sandboxd.sandbox.mounts.protected import Protected
from sandboxd.sandbox.mounts.runtimes import Runtimes
from sandboxd.sandbox.mounts.supervision import Supervision
from sandboxd.sandbox.mounts.table import MountTable
from sandboxd.sandbox.mounts.user_files import UserFiles
from sandboxd.sandbox.mounts.user_setup import LayeredCache, UserSetup, own_paths
from sandboxd.sandbox.mounts.writable import Writable
from sandboxd.sandbox.secrets.hiding import Hiding, ignore_lines
from sandboxd.sandbox.secrets.trees import Findings
from sandboxd.sandbox.spec import Spec

_NOBODY, _ORDINARY = 65534, 1000


@dataclass(frozen=True)
class MountPlan:
    table: MountTable
    files: Mapping[str, bytes]  # made for the sandbox
    environment: Mapping[str, str]  # beneath the profile's own
    host_fs: HostSnapshot  # tells whether the machine still looks as it did
    supervision: Supervision
    private: PrivateTrees  # the private home and its like, which the table leaves out
    caches: Sequence[LayeredCache]
    withheld: Sequence[tuple[str, str]]  # paths, and what to say of each if the call fails
    findings: Findings  # of the search for files to hide


def tool_user() -> User:
    """The daemon's own user, unless that is root."""
    uid, gid = os.geteuid(), os.getegid()
    if uid:
        return User(uid=uid, gid=gid, host_uid=uid, host_gid=gid)
    if os.stat("/proc/sys").st_uid == 0:  # the machine's root, not just a user namespace's
        uid = gid = _NOBODY
    return User(uid=_ORDINARY, gid=_ORDINARY, host_uid=uid, host_gid=gid)


def plan_mounts(
    spec: Spec,
    dirs: Dirs,
    protected: Protected,
    extra_files: Mapping[str, bytes],
    *,
    host_programs: bool = True,
    dry_run: bool = False,
) -> MountPlan:
    """Raises RequestError for a grant that can't be made. An image needs no `host_programs`.

    A `dry_run` is only looked at, so it prepares nothing on the machine.
    """
    profile, host_fs, table, user = spec.profile, HostSnapshot(), MountTable(), tool_user()
    files = base_system.files(profile, user["uid"], user["gid"])
    files |= extra_files
    environment = base_system.environment()

    for path in spec.inputs:
        found = host_fs.resolve(path)
        if found.links or not (found.info and stat.S_ISREG(found.info.st_mode)):
            raise RequestError(f"the input file {path} is no longer a plain file")
    writable = Writable(profile, protected, host_fs)
    taken = [*files, *own_paths(profile), *(one.target for one in spec.mounts)]
    grants.grant(table, profile, host_fs, writable, taken)
    guards.hide_private_entries(table, profile, protected.home, host_fs)
    user_files = UserFiles(table, host_fs, profile, protected, writable)
    setup = UserSetup(spec, dirs.state, user_files)
    if host_programs:
        base_system.add_system(table, host_fs)
        runtimes = Runtimes(table, host_fs, protected.home, spec.search_path, writable)
        runtimes.add_program(spec.program, profile.workdir)
        if profile.toolchains:
            runtimes.add_toolchains(profile.project)
        setup.add(runtimes)
        environment |= runtimes.environment | {"PATH": runtimes.search_path()}
        roots = runtimes.roots | runtimes.versions
        guards.hide_runtime_settings(table, roots, profile, protected.home, host_fs)
    else:
        setup.add(None)
    guards.guard(table, profile, protected, host_fs)
    findings = Hiding(user_files, dirs.state, dry_run).hide()
    guards.seal(table, profile, host_fs)
    if profile.write and not dry_run:
        if missing := guards.missing_directories(table, protected, host_fs):
            _make_directories(missing)
            return plan_mounts(spec, dirs, protected, extra_files, host_programs=host_programs)
        guards.refuse_missing_files(table, protected, host_fs)
    if not dry_run:
        writable.record()
    files |= {e.target: e.content for e in table.entries.values() if e.content is not None}
    # After the guards, which would hide them as part of sandboxd's state.
    for mount in spec.mounts:
        grants.mount(table, mount, host_fs)
    is_private = any(is_within(profile.workdir, tree) for tree in setup.private.sources)
    if host_programs and not (is_private and profile.workdir in dict(spec.private)):
        _check_workdir(profile.workdir, table, host_fs)
    setup.finish(dry_run)
    files |= setup.files
    if supervision.is_needed(profile, host_fs):  # a held directory is on another file system
        environment |= {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    elif IGNORE in files:
        files[IGNORE] += ignore_lines(table)
    if setup.home:
        files |= base_system.files(profile, user["uid"], user["gid"], setup.home)
    own = [*setup.private.sources, *(cache.target for cache in setup.caches)]
    return MountPlan(
        table,
        files,
        environment | setup.environment,
        host_fs,
        supervision.plan(table, profile, host_fs, own),
        setup.private,
        setup.caches,
        setup.withheld,
        findings,
    )


def _make_directories(paths: set[str]) -> None:
    for path in paths:
        try:
            os.makedirs(path, 0o700, exist_ok=True)  # two mounts may show the same directory
        except OSError as error:
            raise RequestError(
                f"sandboxd trusts what is in {path}, and cannot make that directory to guard it "
                f"({error.strerror}); make it, or grant `write` on less"
            ) from None


def _check_workdir(workdir: str, table: MountTable, host_fs: HostSnapshot) -> None:
    if workdir in base_system.SCRATCH_SPACES or any(is_within(t, workdir) for t in table.entries):
        return
    found = host_fs.resolve(workdir)
    if found.info is None or not table.shows(found.path):
        raise RequestError(
            f"the working directory {workdir} is not in the sandbox; "
            "grant it with `read` or `write`, or change the profile's `workdir`"
        )
    table.links |= found.links
