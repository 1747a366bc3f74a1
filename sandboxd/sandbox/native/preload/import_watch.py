"""Notes every file that a program's imports look at, so that a change outdates its template."""

import os

from sandboxd.base.pathnames import is_within
from sandboxd.sandbox.backend import Plan
from sandboxd.sandbox.syscalls.startup_watch import StartupWatch, syscalls_to_observe

OBSERVED = syscalls_to_observe(files=True, network=True)


class ImportWatch(StartupWatch):
    def __init__(self, plan: Plan, *, hold: bool) -> None:
        super().__init__(plan.spec, hold=hold)
        self._mount_plan = plan.mount_plan

    def _locate(self, inside: str) -> tuple[str, bool] | None:
        if "/__pycache__/" in inside and not inside.endswith("/"):  # its source is looked at too
            return None
        path, table = os.path.normpath(inside), self._mount_plan.table
        top = "/" + path.split("/")[1]
        if top in table.links:  # such as /lib
            path = os.path.join("/", table.links[top]) + path.removeprefix(top)
        if entry := table.at(path):
            source = entry.source + path.removeprefix(entry.target) if entry.source else path
            return None if entry.access == "device" else (source, entry.access == "write")
        for target, kept in self._mount_plan.private.sources.items():
            if kept and is_within(path, target):
                return kept + path.removeprefix(target), True
        return None
