"""Makes seeded calls of every kind while processes are killed and the config is changed."""

import argparse
import sys
import tempfile
from contextlib import ExitStack

from tests.support.sealed import seal


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=500_000)
    parser.add_argument("--minutes", type=float, help="stop each round at a tenth of this")
    parser.add_argument("--callers", type=int, default=16, help="every second one has a shim")
    parser.add_argument("--pause", type=float, default=1, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    seal()  # Before any import that may start a thread.
    from benchmarks.soak.rounds import Soak

    with tempfile.TemporaryDirectory(prefix="soak-") as files, ExitStack() as stack:
        tempfile.tempdir = files
        problems = Soak(stack, options).run()
    for what, found in problems.items():
        print(f"{'FAILED' if found else 'passed'} {what}: {len(found)}")
        for line in found[:25]:
            print(f"    {line[:700]}")
    return any(problems.values())


if __name__ == "__main__":
    sys.exit(main())
