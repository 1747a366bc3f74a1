"""`run_shell` and `run_python`: under the profile that the caller chose, and described for it."""

from collections.abc import Mapping
from typing import Any

from sandboxd.base.errors import RequestError
from sandboxd.call.request import Call, Caller
from sandboxd.config.layers import merge
from sandboxd.policy.profile import Profile
from sandboxd.sandbox.config_snapshot import ConfigSnapshot
from sandboxd.sandbox.manager import Sandboxes
from sandboxd.sandbox.repository import with_repository
from sandboxd.tools import description
from sandboxd.tools.command import CommandTool

# Of a command's output, for `read_result`. A model gets no more than `limits.output` at a time.
_KEPT_BYTES = 8 << 20


class BuiltInTool(CommandTool):
    is_always_summarised = True
    lasts = description.FRESH

    def __init__(
        self, name: str, snapshot: ConfigSnapshot, sandboxes: Sandboxes, caller: Caller
    ) -> None:
        self._snapshot, self._caller = snapshot, caller
        super().__init__(name, snapshot.config, sandboxes)

    def describe(self) -> None:
        """Adds the facts of its sandbox to its definition, which only a listing needs."""
        try:
            profile = with_repository(self.profile(self._caller), self._snapshot)
            written = merge(self._layers())
            is_apart = self._caller.shell.keep and not self.keeps_sandbox
            facts = description.describe(
                profile, written, self.lasts + description.APART * is_apart
            )
        except RequestError as error:
            facts = f"Every call fails until the user has fixed this: {error}"
        self.definition["description"] = f"{self.settings.description}\n{facts}".strip()

    def _profile_name(self) -> str:
        return self._caller.shell.profile or self.settings.profile

    def _extra(self) -> Mapping[str, Any]:
        return merge([self.settings.layer, self._caller.shell.grants])

    def _output_limit(self, call: Call, profile: Profile) -> int:
        return max(profile.limits.output, _KEPT_BYTES if call.caller.connection else 0)
