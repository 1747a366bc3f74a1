"""A server's tool, prompt or resource, as the daemon calls it."""

import time
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.call import definitions
from sandboxd.call.connection import Json
from sandboxd.call.lost_sandboxes import was_lost
from sandboxd.call.request import CALL_TOOL, Call, Caller, Permit
from sandboxd.call.result import Result
from sandboxd.call.tool import Tool
from sandboxd.config.sections.gate import Labels
from sandboxd.policy.profile import Profile
from sandboxd.servers.discovery import Discovery
from sandboxd.servers.failure import ServerError
from sandboxd.servers.instance import Instance
from sandboxd.servers.instances import Instances
from sandboxd.servers.launch import Launch, profile_of
from sandboxd.servers.listing import ALWAYS_LISTED, KINDS, LIST_TOOLS, Listing
from sandboxd.servers.names import qualify

_RESTARTED = (
    "the server was started anew, as it or the daemon had exited, or its config, paths or hidden "
    "files had changed; what it held in memory is gone"
)


class _OfServer(Tool):
    is_confined = True

    def __init__(self, launch: Launch, kind: str, own_name: str, instances: Instances) -> None:
        settings = launch.settings
        self._launch, self._kind, self._instances = launch, kind, instances
        self._entry = settings.for_tool(own_name) if kind == LIST_TOOLS else None
        self.own_name = own_name
        self.name = own_name if launch.caller.only_server else self.qualified_name
        self.server = launch.name
        self.settings = settings.overridden_by(self._entry)
        self.keeps_sandbox = launch.is_kept

    @cached_property
    def qualified_name(self) -> str:
        return qualified_name(self._launch, self._kind, self.own_name)

    @property
    def labels(self) -> Labels:
        labels, launch = self.settings.labels, self._launch
        own_profile = not (self._entry and self._entry.profile)
        only_code = own_profile and launch.reads_only_its_script
        if labels.private is None and only_code and not launch.profile.network.secrets:
            return labels.model_copy(update={"private": False})
        return labels

    def profile(self, caller: Caller) -> Profile:
        launch = self._launch
        if self._entry and self._entry.profile:
            return profile_of(launch.snapshot, launch.settings, self._entry.profile, caller)
        return launch.profile

    def check(self, call: Call) -> None:
        """The server checks the arguments, and often takes more than its schema says."""

    def lock_key(self, call: Call, profile: Profile) -> Hashable | None:
        # A kept instance is one process, which orders its own calls as it would anywhere.
        if self.keeps_sandbox and call.caller.connection:
            # But a call that brings a path replaces it, and must not do that under another.
            follows = self._launch.settings.ask_paths and profile != self._launch.profile
            return (self.server, call.caller.connection) if follows else None
        return self._launch.under(profile, explain=False).lock_key

    def paths(self, profile: Profile) -> tuple[str, ...]:
        return self._launch.under(profile, explain=False).paths


class ServerTool(_OfServer):
    def __init__(
        self,
        launch: Launch,
        kind: str,
        own_name: str,
        listing: Listing,
        instances: Instances,
        discovery: Discovery,
    ) -> None:
        super().__init__(launch, kind, own_name, instances)
        self._discovery = discovery
        self._listed = self._entry_in(listing)
        self.definition = self._listed | {KINDS[kind].identifier: self.name}
        self.pin = definitions.key(KINDS[kind].noun, own_name)
        self.offered = listing.definitions(launch.project)
        self.server_version = listing.version

    @property
    def launch(self) -> Launch:
        return self._launch

    def has_own_copy(self, path: str) -> bool:
        """Whether the connection's instance made this file, and so needs no grant for it."""
        kept = self._instances.kept(self._launch)
        return bool(kept and kept.outputs.is_current(path))

    async def run(self, call: Call, permit: Permit) -> Result:
        if call.method == "resources/subscribe" and not self.keeps_sandbox:
            raise RequestError(
                f'a subscription needs lifetime = "connection" for server {self.server!r}'
            )
        launch, instances = self._launch.under(permit.profile, call.explain), self._instances
        connection = call.caller.connection if launch.is_kept else None
        began, instance = time.perf_counter(), None
        try:
            with call.cancellation.interrupts():
                if connection:
                    instance = await instances.keep(launch, connection)
                else:
                    harmless = launch.without_effects() is launch
                    is_usual = set(launch.paths) == set(self.paths(self.profile(call.caller)))
                    refill = is_usual and (harmless or not permit.approved)
                    instance = await instances.take(launch, refill=refill)
                await self._check_unchanged(instance, self.lock_key(call, permit.profile))
            setup_ms = round(1000 * (time.perf_counter() - began), 3)
            result = await instance.serve(call, permit, self._params(call))
        except ServerError as error:
            return error.result(call.method)
        finally:
            if instance and not connection:
                instance.release()
        if connection:
            await instances.after_kept_call(instance, call.snapshot)
            key = (ServerTool, launch.name, call.caller.project)
            is_new = connection.state.setdefault(key, instance) is not instance
            if (was_lost(call.caller, launch.name) or is_new) and instance.is_alive:
                reason = "; ".join(filter(None, [_RESTARTED, result.reason]))
                result = replace(result, reason=reason, annotate=True)
            # One that ended in this call has said so already.
            if instance.is_alive or not result.reason:
                connection.state[key] = instance
            else:
                del connection.state[key]
        return result.with_usage(setup_ms=setup_ms)

    def _params(self, call: Call) -> Json:
        if call.method == CALL_TOOL:
            return {"name": self.own_name, "arguments": call.arguments}
        named = {KINDS[self._kind].identifier: self.own_name}
        if call.method == "completion/complete":
            return call.arguments | {"ref": call.arguments["ref"] | named}
        return call.arguments | named

    def _entry_in(self, listing: Listing) -> Json:
        return listing.lists.get(self._kind, {}).get(self.own_name, {})

    def _has_changed_in(self, listing: Listing) -> bool:
        """The gate decided about the listed definition, so no other may run."""
        is_pinned = self.server not in self._launch.config.settings.trust.unpinned
        return is_pinned and self._kind in ALWAYS_LISTED and self._entry_in(listing) != self._listed

    @property
    def _changed_since_listing(self) -> str:
        noun = KINDS[self._kind].noun
        return (
            f"has changed this {noun} since it was listed, so it was not called; "
            f"list the {noun}s again"
        )

    async def _check_unchanged(self, instance: Instance, held: Hashable | None) -> None:
        has_changed = self._has_changed_in(instance.listing)
        # Under another profile than its own, a server may always describe itself otherwise.
        if has_changed and instance.launch.profile != self._launch.profile:
            has_changed = self._has_changed_in(await self._discovery.current(self._launch, held))
        if has_changed:
            raise ServerError(f"server {self.server!r} {self._changed_since_listing}")


class Unavailable(_OfServer):
    """Stands in for whatever a server that won't start might offer. It never calls anything."""

    is_defined = False

    def __init__(
        self, launch: Launch, kind: str, name: str, error: SandboxdError, instances: Instances
    ) -> None:
        prefix = "" if launch.caller.only_server else launch.settings.prefix_for(launch.name)
        super().__init__(launch, kind, name.removeprefix(prefix), instances)
        self.name, self.definition = name, {KINDS[kind].identifier: name}
        self._error = error

    async def run(self, call: Call, permit: Permit) -> Result:
        try:
            # Once more, to name the files that it was refused.
            if call.explain and not self._launch.settings.url:
                launch = self._launch.under(permit.profile, explain=True)
                with call.cancellation.interrupts():
                    (await self._instances.take(launch, refill=False)).release()
            raise self._error
        except ServerError as error:
            return error.result(call.method)


def qualified_name(launch: Launch, kind: str, own_name: str) -> str:
    """An address stays as it is, since results link to it."""
    if KINDS[kind].identifier != "name":
        return own_name
    return qualify(launch.settings.prefix_for(launch.name), own_name)
