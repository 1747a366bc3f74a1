"""Lets a server's grants follow its call: to the paths that the arguments name."""

import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from anyio.to_thread import run_sync

from sandboxd.base.errors import DeniedError, SandboxdError
from sandboxd.base.pathnames import ancestors, is_within
from sandboxd.base.report import Denial, DenialKind, Outcome
from sandboxd.base.text import shorten
from sandboxd.call import annotations
from sandboxd.call.request import CALL_TOOL, Call
from sandboxd.call.result import ApprovalRequiredError, Result
from sandboxd.config.paths import PathVariables
from sandboxd.config.saving import Edit, profile_edit
from sandboxd.config.toml_writer import config_path
from sandboxd.gate.approval import afterwards, question
from sandboxd.gate.approval.approvals import Approvals, Request
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.authorization import Authorization
from sandboxd.gate.record import AuditEntry
from sandboxd.policy import advice
from sandboxd.policy.compare import access
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.mounts.host_snapshot import HostSnapshot
from sandboxd.sandbox.mounts.named import NamedGuards, is_database
from sandboxd.sandbox.repository import with_repository
from sandboxd.servers import named_paths
from sandboxd.servers.launch import project_of
from sandboxd.servers.named_paths import Named
from sandboxd.servers.tool import ServerTool

_ALWAYS_THERE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/scratch", "/state")
# A file that is granted by itself cannot be removed or renamed.
_NEEDS_DIRECTORY = re.compile(r"(?<![a-z])(move|rename|delete|remove)", re.IGNORECASE)
_MAX_ASKED = 16


class PathGrant(NamedTuple):
    verb: Literal["read", "write", "create"]  # what is created is copied out after the call
    path: str  # with its links resolved
    spelt: str  # a grant of this brings the links along

    def still_exists(self) -> bool:
        return os.path.realpath(self.spelt) == self.path and os.path.exists(self.path)


class PathQuestions:
    """For one call to a server with `ask_paths`."""

    def __init__(self, call: Call, authz: Authorization, tool: ServerTool) -> None:
        self._call, self._authz, self._tool = call, authz, tool
        self._profile, self._project = authz.require_allowed(), project_of(call.caller)
        self._home, connection = call.caller.home, call.caller.connection
        state = connection.state if connection else {}
        owner = tool.server, call.caller.project
        # What the user allowed for the connection, and what its kept instance has been given.
        self._allowed: set[PathGrant] = state.setdefault(("allowed paths", owner), set())
        self._held: set[PathGrant] = state.setdefault(("held paths", owner), set())
        self._replaced: set[str] = state.setdefault(("replaced files", owner), set())
        # What the server missed although no call named it, and the user has allowed since.
        self._missed: set[PathGrant] = state.setdefault(("missed paths", owner), set())
        self._owner = "paths", call.caller.client, owner, connection.id if connection else None
        self._named: list[Named] = []
        self._guarded: list[Denial] = []

    @classmethod
    def of(cls, call: Call, authz: Authorization) -> "PathQuestions | None":
        tool = authz.tool
        if isinstance(tool, ServerTool) and tool.launch.settings.ask_paths:
            return None if authz.require_allowed().image else cls(call, authz, tool)
        return None

    async def grant(self, approvals: Approvals, record: AuditEntry) -> Authorization:
        """Raises DeniedError unless the user and the ceiling allow all that the call names."""
        call, tool, recipe = self._call, self._tool, self._tool.launch.recipe
        if call.method == CALL_TOOL:
            schema, only = (
                tool.definition.get("inputSchema"),
                recipe.path_arguments if recipe else None,
            )
            workdir = self._profile.workdir
            self._named = named_paths.find(call.arguments, schema, self._home, workdir, only)
            if recipe and workdir == self._project:
                self._named += [Named(os.path.join(workdir, one), None) for one in recipe.outputs]
        self._held -= {one for one in self._held if not one.still_exists()}
        grants = await run_sync(self._needed_grants) if self._named else []
        granted = [one for one in grants if one.verb != "create"]
        if missed := await self._allowed_since(approvals):
            call.snapshot.ceiling.admit(self._widened(missed), project=call.caller.project)
        profile = self._widened([*self._held, *granted, *missed])
        outputs = tuple(one.path for one in grants if one.verb == "create")
        if grants:
            most = replace(profile, write=(*profile.write, *outputs))
            call.snapshot.ceiling.admit(most, project=call.caller.project)
        if unapproved := [one for one in grants if not self._is_allowed(one)]:
            await self._ask(unapproved, approvals, record)
        if tool.keeps_sandbox:  # so that it is not started anew for each call
            self._held.update(filter(self._is_allowed, granted))
        return replace(self._authz, profile=profile, outputs=outputs)

    async def end(self, result: Result, approvals: Approvals, record: AuditEntry) -> Result:
        """Asks about the first file whose refusal may have made the call fail."""
        call, result = self._call, self._with_hints(result)
        for denial in afterwards.causes(result):
            key, entry = advice.parse(denial.hint) or ("", "")
            if key in ("read", "write") and (grant := await run_sync(self._advised, key, entry)):
                edit = profile_edit(
                    call.snapshot.config,
                    self._profile.name,
                    key,
                    config_path(grant.path, self._home),
                )
                binding = self._owner, grant
                request = self._request(binding, [grant], afterwards.REASON, [edit], record)
                return await afterwards.ask(call, approvals, request, result, denial)
        return result

    def _advised(self, key: str, entry: str) -> PathGrant | None:
        """The grant that a hint advises, unless a guard or the ceiling is against it."""
        snapshot, spelt = self._call.snapshot, PathVariables(self._home, None).path(entry)
        grant = PathGrant("read" if key == "read" else "write", os.path.realpath(spelt), spelt)
        with (
            suppress(SandboxdError),
            NamedGuards(self._profile, snapshot.protected, self._project).opened() as guards,
        ):
            is_guarded = guards.hidden(grant.path) or (
                key == "write" and guards.read_only(grant.path)
            )
            only_reads = annotations.claims_read_only(self._tool.definition, self._tool.labels)
            if grant.still_exists() and not (is_guarded or (key == "write" and only_reads)):
                snapshot.ceiling.admit(self._widened([grant]), project=self._call.caller.project)
                return grant
        return None

    async def _allowed_since(self, approvals: Approvals) -> list[PathGrant]:
        once = []
        for request in approvals.answered():
            match request.binding:
                case (whose, PathGrant() as grant) if whose == self._owner:
                    answer = await approvals.obtain(self._call, request)
                    once += [grant] if answer is Answer.ONCE else []
                    self._missed.update([grant] if answer is Answer.CONNECTION else [])
        return [grant for grant in (*self._missed, *once) if grant.still_exists()]

    def _with_hints(self, result: Result) -> Result:
        """Names the guarded paths, and readies a repeat for a file that the server replaces."""
        files, denials = {os.path.realpath(one.path) for one in self._named}, []
        for denial in result.denials:
            beside = {f for f in files if os.path.dirname(f) == os.path.dirname(denial.target)}
            wants_directory = (advice.parse(denial.hint) or ("", ""))[0] == "write"
            is_new = beside - self._replaced and denial.target in files
            if wants_directory and is_new and self._call.caller.connection and not self._guarded:
                self._replaced |= beside
                denial = replace(denial, hint="the server needs its directory too; repeat the call")
            denials.append(denial)
        result = replace(result, denials=tuple(denials))
        failed = result.outcome is not Outcome.OK
        return result.with_hints(
            tuple(d for d in self._guarded if failed or "read-only" not in d.hint)
        )

    def _needed_grants(self) -> list[PathGrant]:
        guards = NamedGuards(self._profile, self._call.snapshot.protected, self._project)
        with guards.opened():
            found = [grant for named in self._named if (grant := self._grant_for(named, guards))]
        now = self._widened(list(self._held))
        grants = [one for one in dict.fromkeys(found) if not self._has(now, one)]
        own = [one for one in grants if one.verb != "create" and self._tool.has_own_copy(one.path)]
        if all(one in own or one.verb == "create" for one in grants):  # the instance can stay
            return [one for one in grants if one not in own]
        # What will lie in a granted directory needs nothing of its own.
        wider = self._widened([*self._held, *(one for one in grants if one.verb == "write")])
        return [one for one in grants if one.verb == "write" or not self._has(wider, one)]

    def _grant_for(self, named: Named, guards: NamedGuards) -> PathGrant | None:
        tool, recipe = self._tool, self._tool.launch.recipe
        found = HostSnapshot().resolve(named.path)
        # `resolve` stops at a missing name, after which a link's `..` can lead to more links.
        path = found.path if found.info or not found.links else os.path.realpath(named.path)
        if any(is_within(path, tree) for tree in _ALWAYS_THERE) and not self._is_inside(path):
            return None
        parent = next(filter(os.path.lexists, ancestors(path)), "/")
        if not found.info and (parent == "/" or not os.access(parent, os.W_OK | os.X_OK)):
            return None  # more likely a path of some API
        if self._has(self._profile, PathGrant("write", path, path)):
            return None
        if why := guards.hidden(path):
            self._guard(path, f"{why}, so naming it in a call does not grant it")
            return None
        writes = not annotations.claims_read_only(tool.definition, tool.labels)
        writes |= bool(recipe and named.argument in recipe.output_arguments and not found.info)
        writes |= named.argument is None
        if writes and (why := guards.read_only(path)):
            self._guard(path, f"{why}, so it is {'read-only' if found.info else 'not made'}")
            writes = False
        # A link in the project may be a tool's work, and no grant leads through such a one.
        spelt = path if any(map(self._is_inside, found.links)) else named.path
        if not writes:
            return PathGrant("read", path, spelt) if found.info else None
        if found.info:
            is_replaced = path in self._replaced or bool(_NEEDS_DIRECTORY.search(tool.own_name))
            needs_parent = is_replaced or (is_database(path) and os.path.isfile(path))
        else:
            now = self._widened(list(self._held))
            has_room = (
                self._is_inside(path) or is_within(path, self._home) or is_within(path, "/tmp")
            )
            needs_parent = (
                not has_room or is_database(path) or bool(access(now, parent, self._home))
            )
        if needs_parent and not (guards.hidden(parent) or guards.read_only(parent)):
            return PathGrant("write", parent, parent)
        return PathGrant("write", path, spelt) if found.info else PathGrant("create", path, path)

    def _guard(self, path: str, hint: str) -> None:
        self._guarded.append(Denial(DenialKind.FILE, path, 1, hint))

    def _has(self, profile: Profile, grant: PathGrant) -> bool:
        real = replace(
            profile,
            read=tuple(map(os.path.realpath, profile.read)),
            write=tuple(map(os.path.realpath, profile.write)),
        )
        # Beneath a write grant the sandbox's own guards decide.
        if any(is_within(grant.path, tree) for tree in real.write):
            return access(real, grant.path, self._home) is not None
        enough = ("read", "overlay") if grant.verb == "read" else ("overlay",)
        return access(real, grant.path, self._home) in enough

    def _widened(self, grants: list[PathGrant]) -> Profile:
        if not grants:
            return self._profile
        profile, writes = self._profile, {one.spelt for one in grants if one.verb == "write"}
        reads = {one.spelt for one in grants if not any(is_within(one.spelt, w) for w in writes)}
        wider = replace(
            profile,
            read=(*(path for path in profile.read if path not in writes), *sorted(reads)),
            write=(*profile.write, *sorted(writes)),
            project=profile.project or self._project,  # in which secrets are hidden
        )
        return with_repository(wider, self._call.snapshot)

    def _is_inside(self, path: str) -> bool:
        return self._project is not None and is_within(path, self._project)

    def _is_allowed(self, grant: PathGrant) -> bool:
        settings, variables = self._tool.launch.settings, PathVariables(self._home, self._project)
        listed = [*settings.may_write, *(settings.may_read if grant.verb == "read" else ())]
        trees = [variables.path(one) for one in listed if self._project or "{project}" not in one]
        trees += [one.path for one in self._allowed if grant.verb == "read" or one.verb != "read"]
        # As with a grant, a yes to the home directory leaves out its dot-entries.
        allowed = replace(self._profile, read=tuple(trees), write=(), overlay=())
        return self._is_inside(grant.path) or access(allowed, grant.path, self._home) == "read"

    async def _ask(self, grants: list[PathGrant], approvals: Approvals, record: AuditEntry) -> None:
        call, server = self._call, str(self._tool.server)
        if len(grants) > _MAX_ASKED:
            raise DeniedError(f"a call may name {_MAX_ASKED} paths outside the project; name fewer")
        edits = [
            Edit(
                ("servers", server, "may_read" if one.verb == "read" else "may_write"),
                config_path(one.path, self._home),
            )
            for one in grants
            if server in call.snapshot.config.document.data.get("servers", {})
        ]
        reason = "names a path outside the project"
        request = approvals.open(
            self._request((self._owner, tuple(grants)), grants, reason, edits, record)
        )
        match await approvals.obtain(call, request):
            case None:
                reason = f"it would {shorten(request.action, 500)}"
                raise ApprovalRequiredError(question.instructions(request.id, reason), request.id)
            case Answer.NO:
                raise DeniedError("the user did not allow that path; do not retry unless asked to")
            case Answer.CONNECTION:
                self._allowed.update(grants)
            case Answer.ALWAYS:  # later calls find it in the config
                self._allowed = self._allowed | set(grants)

    def _request(
        self,
        binding: Hashable,
        grants: list[PathGrant],
        reason: str,
        edits: Sequence[Edit | None],
        record: AuditEntry,
    ) -> Request:
        verbs = {"read": "read", "write": "read and change", "create": "create"}
        what = ", ".join(f"{verbs[one.verb]} {record.redact(one.path)}" for one in grants)
        action = f"let {self._tool.server} {what}"
        reason = f"{self._authz.subject.name} {reason}"
        return Request.about(record, binding, action, reason, edits=edits)
