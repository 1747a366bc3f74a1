"""The templates that are kept, and why some programs have none."""

import time
from dataclasses import replace

from anyio.abc import TaskGroup
from cachetools import LRUCache

from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.native.launcher_client import Launcher
from sandboxd.sandbox.native.preload import eligibility
from sandboxd.sandbox.native.preload.template import Planner, Template
from sandboxd.sandbox.spec import Spec

MAX_TEMPLATES = 8
_MAX_STATES, _RETRY_SECONDS = 256, 60


class Templates:
    def __init__(self, planner: Planner, supervisors: Launcher, tasks: TaskGroup) -> None:
        self._planner, self._supervisors, self._tasks = planner, supervisors, tasks
        self._kept: dict[Spec, Template] = {}  # the least recently planned first
        self._states: LRUCache[str, Template | str] = LRUCache(_MAX_STATES)

    @property
    def states(self) -> dict[str, str]:
        found = self._states.items()
        return {name: one if isinstance(one, str) else one.problem for name, one in found}

    async def plan(self, spec: Spec, plain: Plan, can_observe: bool) -> Plan:
        """A plan that resumes a template, or else the plain one."""
        preload = spec.preload
        assert preload
        try:
            eligibility.check(plain, can_observe)
            program = eligibility.parse(preload.command, plain)
        except eligibility.Ineligible as why:
            if not preload.is_automatic:
                self._states[preload.name] = str(why)
            return plain
        key = replace(spec, observed=frozenset())
        template = self._kept.pop(key, None)
        if template and preload.is_automatic and not template.is_current():
            # A file that changes with every call must not have it made again and again.
            due, self._kept[key] = template.began + _RETRY_SECONDS, template
            if time.monotonic() < due:
                return replace(plain, is_best=lambda: time.monotonic() < due)
        if template is None or not template.is_current():
            if template:
                template.retire()
            template = Template(key, preload, program, self._planner, self._supervisors)
            self._tasks.start_soon(template.run)
        self._kept[key] = self._states[preload.name] = template
        if len(self._kept) > MAX_TEMPLATES:
            self._kept.pop(next(iter(self._kept))).retire()
        if preload.is_automatic and not template.settled.is_set():  # no call waits for it
            return replace(plain, is_best=lambda: not template.settled.is_set())
        await template.settled.wait()
        if template.problem:
            return replace(plain, is_best=template.is_current)
        return await template.resuming(spec)

    def clear(self) -> None:
        self._states.clear()
        while self._kept:
            self._kept.popitem()[1].retire()
