"""Works out all that `setup` would change. It writes nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandboxd.admin.importing import entry_forms, importer
from sandboxd.admin.importing import hosts as known
from sandboxd.admin.importing.config_editor import ConfigEditor, numbered
from sandboxd.admin.importing.host_config import Entry, HostConfig
from sandboxd.admin.importing.importer import ImportPlan
from sandboxd.admin.setup.edits import Edit, File
from sandboxd.admin.setup.hosts import Installed
from sandboxd.base.errors import ConfigError
from sandboxd.base.paths import Dirs
from sandboxd.call.request import RUN
from sandboxd.gate.access import Decision, decide
from sandboxd.policy.subjects import Subject

PROFILE = CLIENT = "project-shell"
_GRANTS = {"extends": "project", "network": ["@registries"], "ask_network": True}


@dataclass
class HostPlan:
    installed: Installed
    entry: Edit | None = None  # None if it has a project shell already
    shell_off: Edit | None = None  # None if that is done, or cannot be
    notes: list[str] = field(default_factory=list)


@dataclass
class Plan:
    editor: ConfigEditor  # holds the imports' part of the config
    imports: list[ImportPlan] = field(default_factory=list)
    config: list[Edit] = field(default_factory=list)
    hosts: list[HostPlan] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each leaves a file alone

    @property
    def edits(self) -> list[Edit]:
        return [*self.config, *(host.entry for host in self.hosts if host.entry)]


def make_plan(
    found: Sequence[Installed], dirs: Dirs, home: Path, project: Path | None, skip: Collection[str]
) -> Plan:
    """`project` is for a host that has none. `skip` names servers that are not to be imported."""
    plan = Plan(ConfigEditor(dirs, str(home)))
    hosts = [one.host for one in found]
    usual = (p for p in known.find(home, Path.cwd()) if known.identify(p, home)[0] in hosts)
    for path in dict.fromkeys([*(one.config for one in found if one.config.exists()), *usual]):
        try:
            file = HostConfig(path, home)
            plan.imports.append(importer.make_plan(file, plan.editor, skip, ask=True))
        except ConfigError as error:
            plan.problems.append(str(error))
    options = _add_config(plan)
    for installed in found:
        try:
            plan.hosts.append(_plan_host(installed, options, project, plan.problems))
        except ConfigError as error:
            plan.problems.append(str(error))
    for host in plan.hosts:
        host.notes += _shadowing(host, plan.imports)
    if not any(host.entry for host in plan.hosts):
        plan.config.clear()
    plan.problems = list(dict.fromkeys(plan.problems))
    return plan


def _add_config(plan: Plan) -> list[str]:
    """Returns the options of `sandboxd mcp` that go with it."""
    config, path = plan.editor.config, plan.editor.dirs.config
    if "run_shell" not in config.tools:
        plan.problems.append(f"{path}: tools.run_shell is disabled, so no host will offer it")
    if PROFILE not in config.profile_names:
        plan.config.append(Edit(path=path, key=("profiles", PROFILE), value=_GRANTS))
    clients = config.settings.clients
    needed = Subject("tool", "run_shell"), Subject("command", RUN)
    if all(decide(clients, "", one, None).decision is not Decision.DENY for one in needed):
        return ["--profile", PROFILE]
    if CLIENT not in clients:
        table = {"allow": ["run_shell", "run_python"], "run": True}
        plan.config.append(Edit(path=path, key=("clients", CLIENT), value=table))
    return ["--profile", PROFILE, "--client", CLIENT]


def _plan_host(
    installed: Installed, options: list[str], project: Path | None, problems: list[str]
) -> HostPlan:
    plan = HostPlan(installed, notes=[installed.advice] if installed.advice else [])
    file = File(installed.config)
    if variable := installed.host.project_variable:
        options = [*options, "--project", variable]
    elif not installed.has_project and project:
        options = [*options, "--project", str(project)]
    elif not installed.has_project:
        options = options[2:]  # without the profile
        plan.notes.append("it has no project, so its shell sees no files; --project DIR names one")
    value = importer.shim_entry("--keep", *options) | dict(installed.entry)
    for name in numbered("sandboxd"):
        key = (installed.section, name)
        table = file.get(key)
        usual = entry_forms.usual(installed.host, table) if isinstance(table, dict) else {}
        words = _shim_options(usual)
        if table is None or words == [] or (words == ["--keep"] and "--profile" in options):
            if variables := {**usual.get("env", {}), **value.get("env", {})}:
                value["env"] = variables
            inner, own = entry_forms.own(installed.host, table or {}, value)
            plan.entry = Edit(
                path=file.path, key=(*key, *inner), value=(file.get((*key, *inner)) or {}) | own
            )
            file.apply(plan.entry)  # raises now if it cannot be done
            break
        if words and "--keep" in words:
            break
    try:
        if (off := installed.shell_off) and not (settings := File(off.path)).has(off):
            settings.apply(off)
            plan.shell_off = off
    except ConfigError as error:
        problems.append(str(error))
    return plan


def _shadowing(host: HostPlan, imports: list[ImportPlan]) -> list[str]:
    """A host prefers a project's entry to the user's of the same name."""
    return [
        f"in {entry.project}, the entry {entry.name} of {one.file.path} wins; remove that one"
        for one in imports
        if host.entry and one.file.host == host.installed.host
        for entry in one.file.entries.values()
        if entry.project and entry.name == host.entry.key[-1]
    ]


def _shim_options(table: dict[str, Any]) -> list[str] | None:
    """The words after `sandboxd mcp`. None if the entry runs something else."""
    if not Entry((), table, None).is_sandboxed:
        return None
    words = table.get("args")
    return words[words.index("mcp") + 1 :] if isinstance(words, list) and "mcp" in words else None
