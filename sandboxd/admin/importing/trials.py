"""Tries new servers, and adds to their tables what the trial shows that they need."""

import os
from collections.abc import Callable, Iterable
from tempfile import TemporaryDirectory

import anyio

from sandboxd.admin.importing import home_data
from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.base.errors import RequestError, SandboxdError
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import DenialKind
from sandboxd.call.request import Caller
from sandboxd.config.paths import PathVariables
from sandboxd.config.system_config import SYSTEM_CONFIG
from sandboxd.config.toml_writer import config_path
from sandboxd.egress.consent import About, Consent, Need
from sandboxd.parsing.hostnames import WEB_PORTS, endpoint
from sandboxd.policy import advice, telemetry
from sandboxd.policy.network import NetworkPolicy
from sandboxd.servers.failure import ServerError
from sandboxd.servers.packages import own_data
from sandboxd.servers.packages.runners import PACKAGES
from sandboxd.servers.recipes import program_name
from sandboxd.servers.trial import Trial, try_all

_MAX_ROUNDS, _MAX_QUESTIONS = 4, 16
_FULL_START = (
    "it needs its network or its write grants just to list its tools. Let it have them for that, "
    "with no approval each time?"
)
_HOW = "run this on a terminal and answer yes, or run `sandboxd import --write --yes`"


class Trials:
    """`confirm` gets a server's name and a question, and `progress` its name and a line."""

    def __init__(
        self,
        editor: ConfigEditor,
        progress: Callable[[str, str], None],
        confirm: Callable[[str, str], bool],
    ) -> None:
        self._editor, self._progress, self._confirm = editor, progress, confirm
        self._answers: dict[tuple[str, str], bool] = {}
        self._download_hosts: dict[str, list[str]] = {}
        self._one_at_a_time: anyio.Lock | None = None

    def run(self, names: Iterable[str], project: str) -> dict[str, int | SandboxdError]:
        """For each server, its number of tools or why it does not start."""
        editor, outcomes = self._editor, dict[str, int | SandboxdError]()
        for name in (pending := list(dict.fromkeys(names))):
            for path, why in editor.added[name].questions.items() if name in editor.added else ():
                if self._agrees(
                    name, f"{why}. Let it read and change all of {path} but its dot-entries?"
                ):
                    editor.amend(name, "profiles", "write", config_path(path, editor.home))
                else:
                    outcomes[name] = RequestError(
                        f"{why}; move that to a directory of its own, or {_HOW}"
                    )
        pending = [name for name in pending if name not in outcomes]
        with TemporaryDirectory() as empty:
            for round_left in reversed(range(_MAX_ROUNDS)):
                if not pending:
                    break
                self._one_at_a_time = None
                callers = {name: self._caller(name, project, empty) for name in pending}
                trials = try_all(editor.dirs, editor.config, callers, self._progress, self._consent)
                outcomes |= {name: one.error or len(one.tools) for name, one in trials.items()}
                for name in pending:
                    is_wanted = trials[name].needs_full_start and name in editor.added
                    if is_wanted and self._agrees(name, _FULL_START):
                        editor.switch_on(name, "full_start")
                pending = [
                    name
                    for name in pending
                    if round_left and self._learn(name, trials[name], project)
                ]
        for name, hosts in self._download_hosts.items():
            for host in hosts:
                editor.amend(name, "servers", "download_network", host)
        return outcomes

    def _caller(self, name: str, project: str, empty: str) -> Caller:
        home, projects = self._editor.home, self._editor.config.settings.servers[name].projects
        try:
            project = PathVariables(home, projects[0] if projects else project).use_project()
        except RequestError:
            project = empty
        return Caller(home, project=project, search_path=os.environ.get("PATH", ""))

    def _learn(self, name: str, trial: Trial, project: str) -> bool:
        """Whether its profile grew, so that it is worth another start."""
        editor, home = self._editor, self._editor.home
        settings, grew = editor.config.settings.servers[name], False
        if name not in editor.added or "profiles" not in editor.added[name].tables or settings.url:
            return False
        program = program_name(tuple(settings.command or [""])).rpartition("/")[2]
        names = [one for one in (program, name) if one]
        missed = [d.target for d in trial.denials if d.kind is DenialKind.FILE]
        missed = [path for path in missed if project == home or not is_within(path, project)]
        missed += (
            home_data.usual_places(names[:1], home) if settings.ask_paths and settings.state else []
        )
        granted = editor.config.settings.profiles[settings.profile].write
        for place in home_data.places(missed, home) if settings.ask_paths else ():
            if (entry := config_path(place, home)) in granted or is_within(project, place):
                continue
            question = f"it looks for {entry} as it starts. Let it read and change that?"
            if home_data.is_named_after(place, names, home) or self._agrees(name, question):
                self._progress(name, f"keeps data in {entry}, which is added to its `write`")
                grew |= editor.amend(name, "profiles", "write", entry)
        if isinstance(trial.error, ServerError):
            grew |= any(self._keep_own(name, p) for p in own_data.refused_in(trial.error.stderr))
        # Those of the plain start, which names only what the server complained of.
        for denial in (
            trial.error.denials if isinstance(trial.error, ServerError) and not grew else ()
        ):
            key, entry = advice.parse(denial.hint) or ("", "")
            if key in ("read", "write") and "; to allow it, set" in denial.hint:
                # A hint that warns of a risk is worded otherwise, and is left to the user.
                question = f"it does not start without {denial.target}. Let it {key} {entry}?"
                if self._newly_agrees(name, question):
                    grew |= editor.amend(name, "profiles", key, entry)
            if denial.kind is DenialKind.NETWORK and key and not telemetry.is_likely(entry, name):
                where = " at an internal address" * (key == "internal_hosts")
                question = (
                    f"it does not start without a connection. Let it connect to {entry}{where}?"
                )
                if self._newly_agrees(name, question):
                    grew |= editor.amend(name, "profiles", key, entry)
        return grew

    def _keep_own(self, name: str, path: str) -> bool:
        """Lets a server write a log or the like in its own installation."""
        editor = self._editor
        if path.startswith(f"{PACKAGES}/"):
            inner = path.removeprefix(f"{PACKAGES}/")
            is_new = inner not in editor.config.settings.servers[name].package_data
            return is_new and editor.amend(name, "servers", "package_data", inner)
        question = f"it does not start unless it can write {path}. Let it?"
        has_link = os.path.realpath(path) != path.rstrip("/")
        if has_link or not self._newly_agrees(name, question):
            return False
        editor.create(name, path)
        return editor.amend(name, "profiles", "write", config_path(path.rstrip("/"), editor.home))

    def _newly_agrees(self, name: str, question: str) -> bool:
        """An earlier yes has been acted on already."""
        return (name, question) not in self._answers and self._agrees(name, question)

    def _agrees(self, name: str, question: str) -> bool:
        if (name, question) not in self._answers:
            may_ask = sum(asked == name for asked, _ in self._answers) < _MAX_QUESTIONS
            self._answers[name, question] = may_ask and self._confirm(name, question)
        return self._answers[name, question]

    def _consent(self, name: str) -> Consent:
        hosts = self._download_hosts.setdefault(name, [])

        def entry(need: Need) -> str:
            return endpoint(need.hostname, None if need.port in WEB_PORTS else need.port)

        def is_given(need: Need) -> bool:
            # A host that is recorded may be internal, as it is where a company mirrors it.
            is_allowed = need.about is About.HOST or not beyond_ceiling(need)
            return need.about is About.WILDCARD or (entry(need) in hosts and is_allowed)

        def beyond_ceiling(need: Need) -> str | None:
            internal = need.about is About.INTERNAL
            wanted = NetworkPolicy().allowing(need.hostname, need.port or 0, internal=internal)
            return SYSTEM_CONFIG.ceiling().network_refusal(wanted)

        async def ask(need: Need) -> str | None:
            if telemetry.is_likely(need.hostname, name):
                return telemetry.HINT
            if refusal := beyond_ceiling(need):
                return refusal
            self._one_at_a_time = self._one_at_a_time or anyio.Lock()
            async with self._one_at_a_time:
                question = f"its download wants to connect to {entry(need)}. Allow that?"
                if not await anyio.to_thread.run_sync(self._agrees, name, question):
                    return f"it is not the registry; to allow it, {_HOW}"
            hosts.extend({entry(need)} - set(hosts))
            return None

        return Consent(is_given, ask)
