"""Runs CPython's tests outside and inside, and fails on a difference that is not listed.

All of it runs as a plain user in a sealed network. Root becomes `nobody`, and holds a private
Docker engine open for the container back end.
"""

import argparse
import json
import os
import pwd
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from tests.cpython import differences, interpreter, places
from tests.support import ROOT, engine, sealed
from tests.support.daemon import Daemon

PLACES = [f"{one}-{directory}" for one in places.BACKENDS for directory in places.DIRECTORIES]
_FAILED = ("failed", "crashed")
RESULTS = ROOT / "build/cpython"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cpython", description=__doc__)
    parser.add_argument("modules", nargs="*", default=["*"], help="such as os or 'asyncio.*'")
    parser.add_argument("--places", default="*", help=f"patterns for {', '.join(PLACES)}")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one test")
    parser.add_argument("--resume", action="store_true", help=f"use the results in {RESULTS}")
    parser.add_argument("--sealed", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    patterns = options.places.split(",")
    chosen = [one for one in PLACES if any(fnmatchcase(one, pattern) for pattern in patterns)]
    if not chosen:
        parser.error(f"--places matches none of {', '.join(PLACES)}")
    if not options.sealed:
        return _start_again_sealed(any("container" in place for place in chosen))

    modules, every = {}, interpreter.modules(options.sealed)
    for pattern in options.modules:
        if not (found := [one for one in every if fnmatchcase(one, f"test_{pattern}")]):
            parser.error(f"CPython has no test_{pattern}")
        modules |= dict.fromkeys(found)
    docker = None
    if shared := os.environ.get(engine.SHARED):
        docker = engine.Engine("docker", Path(shared) / "docker/engine.sock")
    elif any("container" in place for place in chosen):
        print("Left out: the container back end, for which root must start an engine.")
        chosen = [place for place in chosen if "container" not in place]
    with ThreadPoolExecutor(options.jobs) as pool, Daemon() as daemon:
        daemon.configure(places.config(options.sealed, docker))
        comparison = Comparison(options, daemon.start(), chosen)
        try:
            list(pool.map(comparison.run, modules))
        finally:
            places.interrupted.set()
        return comparison.summary(len(modules))


def _start_again_sealed(needs_engine):
    command = [sys.executable, "-m", "tests.cpython", f"--sealed={interpreter.install()}"]
    env = dict(os.environ)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if not os.geteuid():
            user = pwd.getpwnam("nobody")
            os.chown(RESULTS, user.pw_uid, user.pw_gid)
            ids = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
            command = ["setpriv", *ids, *command]
            env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": user.pw_dir, "LANG": "C.UTF-8"}
            if needs_engine and engine.BASE_TAR.exists():
                shared = stack.enter_context(tempfile.TemporaryDirectory(prefix="engines-"))
                (run := Path(shared, "docker")).mkdir()
                for path in (stack.enter_context(engine.start("docker", run)).socket, shared):
                    os.chown(path, user.pw_uid, -1)
                env[engine.SHARED] = shared
        command = [sys.executable, "-I", sealed.__file__, *command, *sys.argv[1:]]
        # The tests outside would inherit what `nohup` or a script's background job ignores.
        child = subprocess.Popen(["env", "--default-signal", *command], env=env, cwd=ROOT)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it too, and it cleans up
        return child.wait()


class Comparison:
    def __init__(self, options, daemon, chosen):
        how = options.sealed, daemon, options.timeout
        self._places = {name: places.Place(name, *how) for name in ["outside", *chosen]}
        self._counts = {name: Counter() for name in chosen}
        self._causes = Counter()
        self._resume = options.resume

    def run(self, module):
        outside, lines = self._results("outside", module), []
        for place, counts in self._counts.items():
            inside = self._results(place, module)
            if doubted := self._unlisted(place, outside, inside):
                # Tests that depend on timing fail now and then, on either side.
                inside = self._results(place, module, again=doubted)
                if failed := [test for test in doubted if outside.get(test, [""])[0] in _FAILED]:
                    outside = self._results("outside", module, again=failed)
                for test in set(doubted) - set(self._unlisted(place, outside, inside)):
                    counts["the same only on a second run"] += 1
                    lines.append(f"  {place}: {test}: the same on a second run")
            counts["tests"] += len(outside.keys() | inside.keys())
            for test, (one, other, detail) in differences.between(outside, inside).items():
                cause = differences.cause(place, test, detail)
                counts["differ as listed" if cause else "DIFFER"] += 1
                if cause:
                    self._causes[cause] += 1
                else:
                    last = detail.strip().rpartition("\n")[2][:200]
                    lines.append(f"  {place}: {test}: {one} outside, {other} inside: {last}")
        totals = Counter(result for result, _ in outside.values())
        print(
            "\n".join([f"{module}: outside, {_listed(totals) or 'no tests'}", *lines]), flush=True
        )

    def summary(self, modules):
        print(f"\n{modules} modules. Results and logs are in {RESULTS}.")
        for place, counts in self._counts.items():
            print(f"  {place}: {_listed(counts)}")
        for cause, count in self._causes.most_common():
            print(f"  {count:6,} {cause}")
        return any(counts["DIFFER"] for counts in self._counts.values())

    def _unlisted(self, place, outside, inside):
        found = differences.between(outside, inside).items()
        return [test for test, (*_, said) in found if not differences.cause(place, test, said)]

    def _results(self, place, module, again=None):
        path = RESULTS / place / f"{module}.json"
        kept = json.loads(path.read_text()) if path.exists() and (self._resume or again) else None
        if kept is not None and not again:
            return kept
        results, log = self._places[place].results(module, differences.left_out(place), again)
        results = {test: one for test, one in (kept or {}).items() if test not in again} | results
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(results, indent=0))
        path.with_suffix(".again.log" if again else ".log").write_bytes(log)
        return results


def _listed(counts):
    return ", ".join(f"{count:,} {what}" for what, count in counts.most_common())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume goes on from here.")
