"""The cases that `profile learn` runs, and the tools and servers that they call."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from sandboxd.admin.tuning.cases import Case
from sandboxd.base.errors import RequestError
from sandboxd.base.json_values import strings_in
from sandboxd.base.pathnames import is_within
from sandboxd.config.config import Config
from sandboxd.config.paths import PathVariables
from sandboxd.parsing.suggestions import suggest

CANDIDATE = "_learning"


class Workload:
    def __init__(
        self, config: Config, cases: Sequence[Case], base: str | None, home: str, project: str
    ) -> None:
        """`base` is the profile to start from. By default it is the one that the cases use."""
        self.config, self.cases, self.home, self.project = config, cases, home, project
        if not any(case.outcome == "ok" for case in cases):
            raise RequestError("there is nothing to learn from: no case is meant to pass")
        self._owners = {self._owner(case) for case in cases if case.tool}
        profiles = {getattr(config.settings, s)[name].profile for s, name in self._owners}
        profiles |= {case.profile or "default" for case in cases if case.command}
        if not base and len(profiles) > 1:
            names = ", ".join(sorted(profiles))
            raise RequestError(f"the work has several profiles ({names}); name one with --profile")
        self.base = base or profiles.pop()

    @cached_property
    def usable_project(self) -> str | None:
        """The directory to write as `{project}`, or None if the tool uses fixed paths."""
        tables = [self.config.document.data.get(s, {}).get(name) for s, name in self._owners]
        tables += [layer.values for layer in self.config.layers(self.base)]
        tables += [case.model_dump() for case in self.cases]
        if self.directory or any("{project}" in text for text in strings_in(tables)):
            with suppress(RequestError):
                return PathVariables(self.home, self.project).use_project()
        return None

    @cached_property
    def directory(self) -> str | None:
        """Where commands are meant to run."""
        return os.getcwd() if any(case.command for case in self.cases) else None

    def named_paths(self) -> list[str]:
        """The existing files that the commands and the arguments name."""
        texts = [t for c in self.cases for t in strings_in(c.within(self.project).arguments)]
        for section, name in self._owners:
            table = getattr(self.config.settings, section)[name]
            for word in (*table.command[1:], *getattr(table, "args", ()), *table.env.values()):
                texts.append(os.path.expanduser(word.replace("{project}", self.project)))
        words = [word for case in self.cases for word in case.within(self.project).command]
        paths = [os.path.abspath(word) for word in words if _names_a_file(word)]
        for text in (*texts, *words):
            paths += [
                p for p in (text, *re.findall(r"(?<![\w/])/[\w./+@-]+", text)) if p[:1] == "/"
            ]
        real = {os.path.realpath(path) for path in paths if os.path.exists(path)}
        own = ("/usr", "/dev", "/proc", "/scratch")
        return sorted(p for p in real if p.count("/") > 1 and not any(is_within(p, o) for o in own))

    def with_profile(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """A config that runs the cases under this profile, with no clients or other servers."""
        data = copy.deepcopy(self.config.document.data)
        data.pop("clients", None)
        data.setdefault("profiles", {})[CANDIDATE] = table
        data.setdefault("daemon", {}).update(parked=0, parked_servers=0)  # each run has new ones
        data.setdefault("trust", {})["combination"] = "off"
        for server in data.get("servers", {}).values():
            server["enabled"] = False
        for section, name in self._owners:
            own = data.setdefault(section, {}).setdefault(name, {})
            for one in (own, *own.get("tools", {}).values()):
                one.pop("profile", None)
                one.pop("idempotency", None)  # a repeat would get the first run's result
            own |= {"profile": CANDIDATE, "enabled": True}
        return data

    def _owner(self, case: Case) -> tuple[str, str]:
        servers, tool = self.config.settings.servers, case.tool or ""
        if not case.server and tool in self.config.tools:
            return "tools", tool
        prefixes = {name: one.prefix_for(name) for name, one in servers.items() if one.enabled}
        fitting = [name for name, prefix in prefixes.items() if tool.startswith(prefix)]
        name = case.server or max(fitting, key=lambda name: len(prefixes[name]), default=None)
        if name is None:
            hint = suggest(tool, self.config.tools)
            raise RequestError(f"no tool and no server's prefix fits {tool!r}; try --server{hint}")
        if name not in servers:
            raise RequestError(f"unknown server {name!r}{suggest(name, servers)}")
        if name not in self.config.document.data.get("servers", {}):
            raise RequestError(f"the administrator supplies {name!r}, and with it its profile")
        return "servers", name


def _names_a_file(word: str) -> bool:
    """A bare word such as `test` may be a directory's name by chance."""
    return os.path.exists(word) and (bool(re.search("[./]", word)) or os.path.isfile(word))
