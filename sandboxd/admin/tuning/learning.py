"""Finds the least profile under which some work passes. The work is confined in every run."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sandboxd.admin.tuning import widenings
from sandboxd.admin.tuning.cases import Case, Run
from sandboxd.admin.tuning.trials import Trial, run_cases
from sandboxd.admin.tuning.widenings import PATH_KEYS, Widening
from sandboxd.admin.tuning.work import CANDIDATE, Work
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import is_within
from sandboxd.base.report import Outcome, Report
from sandboxd.config.config import Config
from sandboxd.config.layers import merge
from sandboxd.config.toml_writer import config_path
from sandboxd.policy.compare import excess, with_real_paths
from sandboxd.policy.profile import Profile

_MAX_ROUNDS, _MAX_RAISES = 40, 3
_NOT_RUN = (Outcome.DENIED, Outcome.APPROVAL_REQUIRED, Outcome.SANDBOX_ERROR)
_LISTS = (*PATH_KEYS, "network", "internal_hosts")
_SWITCHES = ("toolchains", "git_identity", "cache")


@dataclass(frozen=True)
class Learnt:
    table: dict[str, Any]
    before: Profile
    after: Profile
    runs: list[Run]  # the replay
    done_without: list[str]  # what was still refused when it first passed


class Learner:
    """With `narrow`, it starts from none of the base's grants, and takes only what the base has."""

    def __init__(
        self,
        work: Work,
        trial: Trial,
        accept: Callable[[Widening], bool],
        say: Callable[[str], None],
        *,
        narrow: bool,
    ) -> None:
        self._work, self._trial, self._say, self._narrow = work, trial, say, narrow
        self._accept = self._is_within_base if narrow else accept
        self._config: Config = work.config
        self._before = work.config.profile(work.base, home=work.home, project=work.project)
        self._start = self._stripped() if narrow else {"extends": work.base}
        self._workdir = self._before.workdir if narrow else None
        if self._before.workdir == "/scratch":
            self._workdir = work.directory
        self._asked: set[Widening] = set()
        self._passed: list[Report] = []  # of the last run that did

    def learn(self) -> Learnt:
        """Raises RequestError if no widening that is accepted makes the work pass."""
        held = self._widen()
        refused = sorted({f"{d.kind} {d.target}" for one in self._passed for d in one.denials})
        for one in sorted(held, key=lambda one: str(one.value), reverse=True):
            held = self._without(one, held)
        for switch in [name for name in _SWITCHES if self._start.get(name)]:
            self._start[switch] = False
            self._start[switch] = not self._passes(held, f"without {switch}")
        self._say("replaying under the result")
        limits = widenings.with_headroom(self._passed, self._profile(held).limits)
        keys = {one.key for one in limits}
        # A server's start-up can need more than its calls, which is all that a report counts.
        for result in ([*(one for one in held if one.key not in keys), *limits], held):
            runs = self._run(result, explain=False, cases=self._work.cases)
            if all(run.works for run in runs if run.case.outcome == Outcome.OK):
                return Learnt(
                    self._table(result), self._before, self._profile(result), runs, refused
                )
        raise _stuck(runs, "the work passed once but not when repeated; it must be repeatable")

    def _widen(self) -> list[Widening]:
        held: list[Widening] = self._kept_whole()
        for number in range(1, _MAX_ROUNDS + 1):
            runs = self._run(held, explain=True)
            failed = [run for run in runs if not run.works]
            self._say(f"run {number}: {failed[0].report.outcome if failed else 'ok'}")
            if not failed:
                return held
            if failed[0].report.outcome in _NOT_RUN:
                raise _stuck(failed, "the work was not run")
            for group in self._candidates(failed, held):
                if granted := self._offer(group, held):
                    held = [one for one in held if not _replaced(one, granted)] + granted
                    break
            else:
                raise _stuck(failed, "the work fails, and no refusal is left that could be lifted")
        raise _stuck(failed, f"the work still fails after {_MAX_ROUNDS} widenings")

    def _candidates(self, failed: list[Run], held: list[Widening]) -> Iterator[list[Widening]]:
        """In groups, of which the later are tried only if the earlier offer nothing."""
        limits = self._profile(held).limits
        found = {one for run in failed for one in widenings.wanted(run.report, limits)}
        named = [Widening("read", path) for path in self._work.named_paths()]
        # A program that resolves a path looks at each directory on the way, and needs none of them.
        on_the_way = {
            one
            for one in found
            if one.key == "read" and any(_lies_beneath(o, one) for o in (*found, *named))
        }
        beyond = [one for one in named if any(_lies_beneath(one, way) for way in on_the_way)]
        direct = sorted({*found, *beyond} - on_the_way, key=lambda one: one.key != "write")
        yield [*widenings.folded(direct, held, self._work.home), *direct]
        yield named
        yield from ([one] for one in sorted(on_the_way, reverse=True))
        # No refusal tells of a directory that was never entered, nor of any in a container.
        if self._workdir and not is_within(self._work.home, self._workdir):
            yield [Widening("read", self._workdir)]
        for key in ("read", "write") if self._narrow else ():
            yield [Widening(key, path) for path in getattr(self._before, key)]

    def _offer(self, group: list[Widening], held: list[Widening]) -> list[Widening]:
        granted: list[Widening] = []
        for one in group:
            raised = sum(asked.key == one.key for asked in self._asked) if one.is_limit else 0
            # Not against `held`: a file may be hidden beneath a broad grant until it is named.
            needless = any(other.covers(one) for other in granted)
            if not (one in self._asked or one in held or needless or raised >= _MAX_RAISES):
                self._asked.add(one)
                if self._accept(one):
                    granted.append(one)
        return granted

    def _without(self, one: Widening, held: list[Widening]) -> list[Widening]:
        """Programs try much that they can do without."""
        if one.is_limit:
            return held
        rest = [other for other in held if other != one]
        if self._passes(rest, f"without {one}"):
            return rest
        weaker = [*rest, Widening("read", one.value)]
        if one.key in ("write", "overlay") and self._passes(weaker, f"only reading {one.value}"):
            return weaker
        return held

    def _passes(self, held: Sequence[Widening], what: str) -> bool:
        passes = all(run.works for run in self._run(held, explain=False))
        self._say(f"{what}: {'ok' if passes else 'fails'}")
        return passes

    def _run(
        self, held: Sequence[Widening], *, explain: bool, cases: Sequence[Case] = ()
    ) -> list[Run]:
        cases = cases or [case for case in self._work.cases if case.outcome == Outcome.OK]
        self._trial.configure(self._work.with_profile(self._table(held)))
        under = [c.model_copy(update={"profile": CANDIDATE, "client": None}) for c in cases]
        runs = list(run_cases(under, self._work.project, self._trial, explain=explain))
        if all(run.works for run in runs):
            self._passed = [run.report for run in runs]
        return runs

    def _table(self, held: Sequence[Widening]) -> dict[str, Any]:
        home, project = self._work.home, self._work.usable_project
        table = merge([self._start, widenings.as_table(held, home, project)])
        # The directory is in the sandbox once something in it is, and not before.
        directory, paths = self._workdir, [one.value for one in held if one.key in PATH_KEYS]
        if directory and any(is_within(p, directory) or is_within(directory, p) for p in paths):
            table["workdir"] = config_path(directory, home, project)
        return {k: v for k, v in table.items() if v and (k, v) != ("extends", "default")}

    def _profile(self, held: Sequence[Widening]) -> Profile:
        table = self._table(held)
        base = table.pop("extends", "default")
        return self._config.profile(
            base, home=self._work.home, project=self._work.project, extra=table
        )

    def _stripped(self) -> dict[str, Any]:
        """The base as one table, without the grants that a refusal would bring back."""
        layers = [
            layer for layer in self._config.layers(self._work.base) if layer.profile != "default"
        ]
        table = merge(layer.values for layer in layers)
        if denied := table.pop("syscalls", {}).get("deny"):
            table["syscalls"] = {"deny": denied}
        return {
            key: value for key, value in table.items() if key not in (*_LISTS, "extends", "workdir")
        }

    def _kept_whole(self) -> list[Widening]:
        """An overlay is never refused anything, so it can only be tried without."""
        return [Widening("overlay", path) for path in self._before.overlay if self._narrow]

    def _is_within_base(self, one: Widening) -> bool:
        real = with_real_paths(self._before, os.path.realpath)
        bare, more = (with_real_paths(self._profile(h), os.path.realpath) for h in ([], [one]))
        return excess(more, real, self._work.home) == excess(bare, real, self._work.home)


def _lies_beneath(inner: Widening, outer: Widening) -> bool:
    is_path = inner.key in PATH_KEYS and inner.value != outer.value
    return is_path and is_within(inner.value, outer.value)


def _replaced(old: Widening, granted: list[Widening]) -> bool:
    """A read grant beneath a write grant would make that part read-only."""
    return any(new.key == old.key if old.is_limit else new.covers(old) for new in granted)


def _stuck(runs: Sequence[Run], why: str) -> RequestError:
    run = next(run for run in runs if not run.works)
    said = [
        f"{run.case.title}: {run.report.outcome}",
        run.output[-1000:].strip(),
        *run.report.notes(),
    ]
    return RequestError("\n".join(filter(None, [why, *said])))
