"""Everything about a sandbox's files and environment, worked out before it is built."""

import hashlib
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sandboxd.errors import RequestError
from sandboxd.launcher.blueprint import User
from sandboxd.places import Places
from sandboxd.policy.sensitive import is_within
from sandboxd.sandbox import forbidden, furnishings, grants, guards
from sandboxd.sandbox.protected import Protected
from sandboxd.sandbox.runtimes import Runtimes
from sandboxd.sandbox.spec import Mount, Spec
from sandboxd.sandbox.survey import Survey
from sandboxd.sandbox.view import View
from sandboxd.sandbox.writable import Writable

_NOBODY, _ORDINARY = 65534, 1000


@dataclass(frozen=True)
class Layout:
    view: View
    files: Mapping[str, bytes]  # made for the sandbox
    environment: Mapping[str, str]  # beneath the profile's own
    survey: Survey  # tells whether the host still looks as it did
    forbidden: Sequence[str]  # absent names, which no mount can guard: removed if they appear


def tool_user() -> User:
    """The daemon's own user, unless that is root."""
    uid, gid = os.geteuid(), os.getegid()
    if uid:
        return User(uid=uid, gid=gid, host_uid=uid, host_gid=gid)
    if os.stat("/proc/sys").st_uid == 0:  # the machine's root, not just a user namespace's
        uid = gid = _NOBODY
    return User(uid=_ORDINARY, gid=_ORDINARY, host_uid=uid, host_gid=gid)


def lay_out(
    spec: Spec,
    places: Places,
    protected: Protected,
    extra_files: Mapping[str, bytes],
    *,
    host_programs: bool = True,
    dry_run: bool = False,
) -> Layout:
    """Raises RequestError for a grant that can't be made. An image needs no `host_programs`.

    A `dry_run` is only looked at, so it prepares nothing on the host.
    """
    profile, survey, view, user = spec.profile, Survey(), View(), tool_user()
    files = furnishings.files(profile, user["uid"], user["gid"], protected.home, survey)
    files |= extra_files
    environment = furnishings.environment(profile)
    mounts = [*spec.mounts, *([_cache(spec, places)] if profile.cache else [])]

    for path in spec.inputs:
        found = survey.resolve(path)
        if found.links or not (found.info and stat.S_ISREG(found.info.st_mode)):
            raise RequestError(f"the input file {path} is no longer a plain file")
    writable = Writable(profile, protected, survey)
    grants.grant(view, profile, survey, writable, taken=[*files, *(one.target for one in mounts)])
    guards.hide_private_entries(view, profile, protected.home, survey)
    if host_programs:
        furnishings.add_system(view, survey)
        runtimes = Runtimes(view, survey, protected.home, spec.search_path, writable)
        runtimes.add_program(spec.program, profile.workdir)
        if profile.toolchains:
            runtimes.add_toolchains(profile.project)
        environment |= runtimes.environment | {"PATH": runtimes.search_path()}
        guards.hide_runtime_settings(view, runtimes.roots, profile, protected.home, survey)
    guards.guard(view, profile, protected, survey)
    if profile.write and not dry_run:
        if missing := guards.missing_directories(view, protected, survey):
            _make_directories(missing)
            return lay_out(spec, places, protected, extra_files, host_programs=host_programs)
        guards.refuse_missing_files(view, protected, survey)
    if not dry_run:
        writable.record()
    files |= {e.target: e.content for e in view.entries.values() if e.content is not None}
    # After the guards, which would hide them as part of sandboxd's state.
    for mount in mounts:
        grants.mount(view, mount, survey)
    if host_programs:
        _check_workdir(profile.workdir, view, survey)
    return Layout(view, files, environment, survey, forbidden.find(view, survey))


def _make_directories(paths: set[str]) -> None:
    for path in paths:
        try:
            os.makedirs(path, 0o700, exist_ok=True)  # two mounts may show the same directory
        except OSError as error:
            raise RequestError(
                f"sandboxd trusts what is in {path}, and cannot make that directory to guard it "
                f"({error.strerror}); make it, or grant `write` on less"
            ) from None


def _cache(spec: Spec, places: Places) -> Mount:
    owner = repr((spec.client, spec.profile.name, spec.profile.project)).encode()
    directory = places.state / "caches" / hashlib.sha256(owner).hexdigest()[:32]
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return Mount(str(directory), furnishings.CACHE, writable=True)


def _check_workdir(workdir: str, view: View, survey: Survey) -> None:
    if workdir in furnishings.SCRATCH_SPACES or any(is_within(t, workdir) for t in view.entries):
        return
    found = survey.resolve(workdir)
    if found.info is None or not view.shows(found.path):
        raise RequestError(
            f"the working directory {workdir} is not in the sandbox; "
            "grant it with `read` or `write`, or change the profile's `workdir`"
        )
    view.links |= found.links
