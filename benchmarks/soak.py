"""Many mixed calls from many callers, to show that nothing is lost, wrong or leaked."""

import argparse
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.sealed import seal


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    seal()  # Before any import that may start a thread.
    import psutil

    from benchmarks.frame import Bench
    from tests.daemon.load import CONFIG, Load, census
    from tests.daemon.wire import Wire, outcomes

    bench = Bench(quick=False, chart=None)
    with bench.daemon(CONFIG) as daemon:
        with Wire(daemon) as wire:
            wire.run("true")
        process, load = psutil.Process(daemon.pid), Load(daemon, options.seed)
        baseline, open_at_first = census(daemon), _open_files(process.pid)
        memory = []
        start = time.monotonic()
        for _ in range(10):
            load.run(options.calls // 10, options.callers)
            memory.append(process.memory_info().rss)
            bench.figure(f"memory after {load.made.total():,} calls", memory[-1] / 2**20, "MiB")
        bench.figure("calls per second", load.made.total() / (time.monotonic() - start))
        print("  calls:", ", ".join(f"{n:,} {kind}" for kind, n in load.made.most_common()))
        for fault in [*load.wrong, *load.lost][:10]:
            print(f"  {fault}")
        bench.target("wrong replies", len(load.wrong), at_most=0)
        bench.target("lost replies", len(load.lost), at_most=0)
        for what, held in census(daemon).items():
            bench.target(f"{what} above the baseline", held - baseline[what], at_most=0)
        for name, count in (_open_files(process.pid) - open_at_first).items():
            print(f"    opened since the baseline: {count} of {name}")
        unrecorded = load.replies.items() - outcomes(daemon).items()
        bench.target("replies that differ from the audit record", len(unrecorded), at_most=0)
        growth = memory[-1] / memory[0] - 1
        bench.target("growth of memory after the first tenth", growth, at_most=0.1)
    sys.exit(bool(bench.missed))


def _open_files(pid):
    """How many descriptors lead to each file, or to each kind of pipe and socket."""
    found = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[re.sub(r":\[\d+]$", "", str(link.readlink()))] += 1
    return found


if __name__ == "__main__":
    main()
