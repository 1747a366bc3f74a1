"""The templates that are alive, and why some programs have none."""

from collections.abc import Hashable
from dataclasses import replace

from anyio.abc import TaskGroup
from cachetools import LRUCache

from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.native.backend import ProcessBackend
from sandboxd.sandbox.native.preload import eligibility
from sandboxd.sandbox.native.preload.template import Template
from sandboxd.sandbox.spec import Preload

MAX_TEMPLATES = 8
_MAX_STATES = 256


class Templates:
    def __init__(self, process: ProcessBackend, tasks: TaskGroup) -> None:
        self._process, self._tasks = process, tasks
        self._alive: dict[Hashable, Template] = {}  # the least recently planned first
        self.states: LRUCache[str, str] = LRUCache(_MAX_STATES)

    async def plan(self, plain: Plan, preload: Preload) -> Plan:
        """A plan that forks, or else the plain one."""
        try:
            eligibility.check(plain)
            program = eligibility.parse(preload.command, plain)
        except eligibility.Ineligible as why:
            self.states[preload.name] = str(why)
            return plain
        key = (
            plain.key,
            plain.spec.snapshot,
            plain.spec.client,
            preload,
            *plain.environment.items(),
        )
        template = self._alive.pop(key, None)
        if template is None or not template.is_current():
            if template:
                template.retire()
            template = Template(plain, program, self._process)
            self._tasks.start_soon(template.run, preload.modules)
        self._alive[key] = template
        if len(self._alive) > MAX_TEMPLATES:
            self._alive.pop(next(iter(self._alive))).retire()
        await template.settled.wait()
        self.states[preload.name] = template.problem
        if template.problem:
            return replace(plain, is_current=lambda: plain.is_current() and template.is_current())
        return template.forking(plain)

    def clear(self) -> None:
        self.states.clear()
        while self._alive:
            self._alive.popitem()[1].retire()
