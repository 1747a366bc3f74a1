"""Times contestants side by side, so that a busy or slow machine treats them alike."""

import math
import random
import statistics
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.daemon import Daemon

# Lets one contestant's background work end before the next one's turn.
SETTLE_SECONDS = 0.05


@dataclass
class Timing:
    """Milliseconds."""

    samples: list[float] = field(default_factory=list)

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def p99(self):
        return sorted(self.samples)[math.ceil(0.99 * len(self.samples)) - 1]


@dataclass
class Bench:
    quick: bool
    chart: Path
    met: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def size(self, full, quick):
        """An amount of work: `quick` under --quick."""
        return quick if self.quick else full

    @contextmanager
    def daemon(self, config=""):
        """A running `tests.support.daemon.Daemon`."""
        with Daemon() as daemon:
            daemon.configure(config)
            yield daemon.start()

    def compare(self, title, contestants, *, rounds, calls=1, pause=0.0, slow=()):
        """Times each of {name: function}, prints a table, and returns {name: Timing}.

        After one round of warming up, the contestants take turns in shuffled order for `rounds`
        rounds. A turn is `calls` calls (one, for the names in `slow`), `pause` seconds apart.
        A function must raise if its work failed.
        """
        timings = {name: Timing() for name in contestants}
        shuffler = random.Random(0)
        for warm in [False] + [True] * self.size(rounds, 1):
            for name in shuffler.sample(list(contestants), len(contestants)):
                time.sleep(SETTLE_SECONDS)
                for _ in range(1 if name in slow else self.size(calls, min(calls, 2))):
                    if pause:
                        time.sleep(pause)
                    start = time.perf_counter()
                    contestants[name]()
                    if warm:
                        timings[name].samples.append(1000 * (time.perf_counter() - start))
        _print_table(title, timings)
        return timings

    def figure(self, what, value, unit=""):
        print(f"  {what}: {value:,.2f} {unit}".rstrip(), flush=True)

    def target(self, what, value, *, at_most=math.inf, at_least=-math.inf):
        met = at_least <= value <= at_most
        bound = f"at most {at_most:.3g}" if at_most < math.inf else f"at least {at_least:.3g}"
        line = f"{what}: {value:.3f} (target: {bound})"
        (self.met if met else self.missed).append(line)
        print(f"  {'met   ' if met else 'MISSED'} {line}", flush=True)

    def ratio(self, what, timings, peer, **bound):
        """A target for sandboxd's median over a peer's, if that peer ran."""
        if peer in timings:
            ratio = timings["sandboxd"].median / timings[peer].median
            self.target(f"{what}, sandboxd over {peer}", ratio, **bound)

    def absent(self, name):
        print(f"  left out, not installed: {name}", flush=True)


def spawn(argv, **options):
    """A contestant that runs a command to its end, with its output captured."""

    def contestant():
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, **options)
        assert done.returncode == 0, done

    return contestant


def sandboxed(client, argv, **options):
    """A contestant that runs a command through a `sandboxd.Client`."""

    def contestant():
        result = client.run(argv, **options)
        assert result.report.outcome == "ok", result

    return contestant


def _print_table(title, timings):
    width = max(map(len, timings))
    first = next(iter(timings.values()))
    print(f"\n{title}\n  {'':{width}} {'median ms':>10} {'p99 ms':>10} {'ratio':>8} {'samples':>8}")
    for name, timing in timings.items():
        figures = f"{timing.median:10.2f} {timing.p99:10.2f} {timing.median / first.median:8.2f}"
        print(f"  {name:{width}} {figures} {len(timing.samples):8}", flush=True)
