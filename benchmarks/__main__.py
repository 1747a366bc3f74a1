"""Runs the benchmark suites, in a network namespace with no way out."""

import argparse
import importlib
import os
import pkgutil
import platform
from pathlib import Path

from tests.support.sealed import seal


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SUITE", help="default: all of them")
    parser.add_argument("--quick", action="store_true", help="try the suites out; figures are void")
    parser.add_argument("--chart", type=Path, default=Path("build/latency.svg"), metavar="FILE")
    options = parser.parse_args()

    seal()  # Before any import that may start a thread.
    from benchmarks.frame import Bench

    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {
        name: importlib.import_module(f"benchmarks.{name}") for name in names if name[0] != "_"
    }
    suites = {name: module.run for name, module in modules.items() if hasattr(module, "run")}
    if unknown := set(options.only) - set(suites):
        parser.error(f"no suite {', '.join(sorted(unknown))}; there are {', '.join(suites)}")

    cores = len(os.sched_getaffinity(0))
    print(f"Linux {platform.release()}, {platform.machine()}, {cores} cores, uid {os.geteuid()}")
    bench = Bench(quick=options.quick, chart=options.chart)
    for name in options.only or suites:
        print(f"\n=== {name} ===")
        suites[name](bench)
    print(f"\nTargets: {len(bench.met)} met, {len(bench.missed)} missed")
    for target in bench.missed:
        print(f"  missed: {target}")


if __name__ == "__main__":
    main()
