"""Finds the smallest profile under which a workload passes. Every run is sandboxed."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sandboxd.admin.tuning import grants
from sandboxd.admin.tuning.cases import Case, Run
from sandboxd.admin.tuning.grants import PATH_KEYS, Grant
from sandboxd.admin.tuning.runner import TemporaryDaemon, run_cases
from sandboxd.admin.tuning.workload import CANDIDATE, Workload
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Outcome, Report
from sandboxd.config.layers import merge
from sandboxd.config.toml_writer import config_path
from sandboxd.policy.compare import SWITCHES, excess, with_real_paths
from sandboxd.policy.profile import Profile

_MAX_ROUNDS, _MAX_RAISES = 40, 3
_NOT_RUN = (Outcome.DENIED, Outcome.APPROVAL_REQUIRED, Outcome.SANDBOX_ERROR)
_LISTS = (*PATH_KEYS, "network", "internal_hosts")


@dataclass(frozen=True)
class LearnedProfile:
    table: dict[str, Any]
    before: Profile
    after: Profile
    runs: list[Run]  # under the final profile
    still_denied: list[str]  # what was still refused when it first passed


class Learner:
    """Adds grants until the cases pass, then drops needless ones. `narrow` keeps to the base."""

    def __init__(
        self,
        workload: Workload,
        trial: TemporaryDaemon,
        accept: Callable[[Grant], bool],
        say: Callable[[str], None],
        *,
        narrow: bool,
    ) -> None:
        self._workload, self._trial, self._say, self._narrow = workload, trial, say, narrow
        self._accept = self._is_within_base if narrow else accept
        self._config = workload.config
        self._before = workload.config.profile(
            workload.base, home=workload.home, project=workload.project
        )
        self._start = self._stripped() if narrow else {"extends": workload.base}
        self._workdir = self._before.workdir if narrow else None
        if self._before.workdir == "/scratch":
            self._workdir = workload.directory
        self._asked: set[Grant] = set()
        self._passed: list[Report] = []  # the reports of the last passing run

    def learn(self) -> LearnedProfile:
        """Runs the search. Raises RequestError if no accepted grant makes the cases pass."""
        accepted = self._widen()
        refused = sorted({f"{d.kind} {d.target}" for one in self._passed for d in one.denials})
        for one in sorted(accepted, key=lambda one: str(one.value), reverse=True):
            accepted = self._without(one, accepted)
        for switch in [name for name in SWITCHES if self._start.get(name)]:
            self._start[switch] = False
            self._start[switch] = not self._passes(accepted, f"without {switch}")
        self._say("replaying under the result")
        limits = grants.with_headroom(self._passed, self._profile(accepted).limits)
        keys = {one.key for one in limits}
        # Reports leave out a server's start-up, so the tighter limits may fail.
        for result in ([*(one for one in accepted if one.key not in keys), *limits], accepted):
            runs = self._run(result, explain=False, cases=self._workload.cases)
            if all(run.works for run in runs if run.case.outcome == Outcome.OK):
                return LearnedProfile(
                    self._table(result), self._before, self._profile(result), runs, refused
                )
        raise _give_up(runs, "the work passed once but not when repeated; it must be repeatable")

    def _widen(self) -> list[Grant]:
        accepted: list[Grant] = self._overlay_grants()
        for number in range(1, _MAX_ROUNDS + 1):
            runs = self._run(accepted, explain=True)
            failed = [run for run in runs if not run.works]
            self._say(f"run {number}: {failed[0].report.outcome if failed else 'ok'}")
            if not failed:
                return accepted
            if failed[0].report.outcome in _NOT_RUN:
                raise _give_up(failed, "the work was not run")
            for group in self._candidates(failed, accepted):
                if granted := self._offer(group, accepted):
                    accepted = [one for one in accepted if not _replaced(one, granted)] + granted
                    break
            else:
                raise _give_up(
                    failed, "the work fails, and no refusal is left that could be lifted"
                )
        raise _give_up(failed, f"the work still fails after {_MAX_ROUNDS} rounds of grants")

    def _candidates(self, failed: list[Run], accepted: list[Grant]) -> Iterator[list[Grant]]:
        """Yields groups of grants to offer. One is tried only if those before gave nothing."""
        limits = self._profile(accepted).limits
        found = {one for run in failed for one in grants.suggested_by(run.report, limits)}
        # A hint may name a path that has yet to be made, and no profile can grant that.
        found = {one for one in found if one.key not in PATH_KEYS or os.path.exists(one.value)}
        named = [Grant("read", path) for path in self._workload.named_paths()]
        # A program that resolves a path looks at each directory on the way, and needs none of them.
        on_the_way = {
            one
            for one in found
            if one.key == "read" and any(_lies_beneath(o, one) for o in (*found, *named))
        }
        beyond = [one for one in named if any(_lies_beneath(one, way) for way in on_the_way)]
        direct = sorted({*found, *beyond} - on_the_way, key=lambda one: one.key != "write")
        yield [*grants.common_directories(direct, accepted, self._workload.home), *direct]
        yield named
        yield from ([one] for one in sorted(on_the_way, reverse=True))
        # No denial names a directory that was never entered, nor any in a container.
        if self._workdir and not is_within(self._workload.home, self._workdir):
            yield [Grant("read", self._workdir)]
        for key in ("read", "write") if self._narrow else ():
            yield [Grant(key, path) for path in getattr(self._before, key)]

    def _offer(self, group: list[Grant], accepted: list[Grant]) -> list[Grant]:
        granted: list[Grant] = []
        for one in group:
            raised = sum(asked.key == one.key for asked in self._asked) if one.is_limit else 0
            # Not against `accepted`: a file may be hidden beneath a broad grant until it is named.
            needless = any(other.covers(one) for other in granted)
            if not (one in self._asked or one in accepted or needless or raised >= _MAX_RAISES):
                self._asked.add(one)
                if self._accept(one):
                    granted.append(one)
        return granted

    def _without(self, one: Grant, accepted: list[Grant]) -> list[Grant]:
        """Drops a grant, or makes it read-only, if the cases still pass."""
        if one.is_limit:
            return accepted
        rest = [other for other in accepted if other != one]
        if self._passes(rest, f"without {one}"):
            return rest
        weaker = [*rest, Grant("read", one.value)]
        if one.key in ("write", "overlay") and self._passes(weaker, f"only reading {one.value}"):
            return weaker
        return accepted

    def _passes(self, accepted: Sequence[Grant], what: str) -> bool:
        passes = all(run.works for run in self._run(accepted, explain=False))
        self._say(f"{what}: {'ok' if passes else 'fails'}")
        return passes

    def _run(
        self, accepted: Sequence[Grant], *, explain: bool, cases: Sequence[Case] = ()
    ) -> list[Run]:
        cases = cases or [case for case in self._workload.cases if case.outcome == Outcome.OK]
        self._trial.configure(self._workload.with_profile(self._table(accepted)))
        under = [c.model_copy(update={"profile": CANDIDATE, "client": None}) for c in cases]
        runs = list(run_cases(under, self._workload.project, self._trial, explain=explain))
        if all(run.works for run in runs):
            self._passed = [run.report for run in runs]
        return runs

    def _table(self, accepted: Sequence[Grant]) -> dict[str, Any]:
        home, project = self._workload.home, self._workload.usable_project
        table = merge([self._start, grants.as_table(accepted, home, project)])
        # The directory exists in the sandbox only once something in it is granted.
        directory, paths = self._workdir, [one.value for one in accepted if one.key in PATH_KEYS]
        if directory and any(is_within(p, directory) or is_within(directory, p) for p in paths):
            table["workdir"] = config_path(directory, home, project)
        return {k: v for k, v in table.items() if v and (k, v) != ("extends", "default")}

    def _profile(self, accepted: Sequence[Grant]) -> Profile:
        table = self._table(accepted)
        base = table.pop("extends", "default")
        return self._config.profile(
            base, home=self._workload.home, project=self._workload.project, extra=table
        )

    def _stripped(self) -> dict[str, Any]:
        """The base profile as one table, without the grants that denials can reveal again."""
        layers = [
            layer
            for layer in self._config.layers(self._workload.base)
            if layer.profile != "default"
        ]
        table = merge(layer.values for layer in layers)
        if denied := table.pop("syscalls", {}).get("deny"):
            table["syscalls"] = {"deny": denied}
        return {
            key: value for key, value in table.items() if key not in (*_LISTS, "extends", "workdir")
        }

    def _overlay_grants(self) -> list[Grant]:
        """The base's overlays. They cause no denials, so they are kept and then tried without."""
        return [Grant("overlay", path) for path in self._before.overlay if self._narrow]

    def _is_within_base(self, one: Grant) -> bool:
        real = with_real_paths(self._before, os.path.realpath)
        bare, more = (with_real_paths(self._profile(h), os.path.realpath) for h in ([], [one]))
        return excess(more, real, self._workload.home) == excess(bare, real, self._workload.home)


def _lies_beneath(inner: Grant, outer: Grant) -> bool:
    is_path = inner.key in PATH_KEYS and inner.value != outer.value
    return is_path and is_within(inner.value, outer.value)


def _replaced(old: Grant, granted: list[Grant]) -> bool:
    """Whether a new grant supersedes it. A read grant under a write grant would block writes."""
    return any(new.key == old.key if old.is_limit else new.covers(old) for new in granted)


def _give_up(runs: Sequence[Run], why: str) -> RequestError:
    run = next(run for run in runs if not run.works)
    said = [
        f"{run.case.title}: {run.report.outcome}",
        run.output[-1000:].strip(),
        *run.report.notes(),
    ]
    return RequestError("\n".join(filter(None, [why, *said])))
