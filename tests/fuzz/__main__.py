"""Fuzzes each parser: Python with atheris, and C with libFuzzer under ASan and UBSan.

The corpus, the logs and each input that fails are kept in build/fuzz.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from tests.support.sealed import seal

_NOISE = r"\s*(#\d|INFO|WARNING|NOTE|SUMMARY|MS:|stat::|0x|Base64|Combine|NEW_FUNC|\^|$)"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=["*"], help="such as urls or 'c_*'")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    seal()  # Before any import that may start a thread.
    from tests.fuzz import compiled
    from tests.fuzz.target import targets

    seeds = {name: target.seeds for name, target in targets().items()} | compiled.SEEDS
    names = [name for name in seeds if any(fnmatchcase(name, one) for one in options.targets)]
    if not names:
        parser.error(f"no such target; there are {', '.join(seeds)}")
    clang = shutil.which("clang") or shutil.which("clang-14")
    if not clang and compiled.SEEDS.keys() & names:
        parser.error("the C targets need libFuzzer: install clang and libclang-rt-dev")
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda name: _run(name, seeds[name], options.seconds, clang), names))
    print(f"{len(names)} targets, {passed.count(False)} with a fault")
    return not all(passed)


def _run(name, seeds, seconds, clang):
    from tests.fuzz import compiled
    from tests.fuzz.target import targets
    from tests.support import ROOT

    (corpus := (directory := ROOT / "build/fuzz" / name) / "corpus").mkdir(
        parents=True, exist_ok=True
    )
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [corpus, f"-artifact_prefix={directory}/", "-timeout=20", "-print_final_stats=1"]
    if name in compiled.SEEDS:
        program = compiled.build(name, directory, [clang, "-fsanitize=fuzzer"])
        commands = [[program, *flags, f"-max_total_time={seconds}", "-max_len=10000"]]
    else:
        module = targets()[name].function.__module__.rpartition(".")[2]
        worker, growing = [sys.executable, "-m", "tests.fuzz.worker", module, name], seconds / 4
        commands = [
            [*worker, "fuzz", *flags, f"-max_total_time={max(1, int(seconds - growing))}"],
            [*worker, "grow", corpus, str(growing)],
        ]
    with tempfile.TemporaryDirectory(prefix="fuzz-") as files:
        options = {"env": os.environ | compiled.ENVIRONMENT | {"TMPDIR": files}, "cwd": ROOT}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        runs = [subprocess.run(command, **options) for command in commands]
    (directory / "log").write_text(log := "".join(run.stdout for run in runs))
    counts = re.findall(r"(executed|stretched)\w*: +(\d+)", log)
    lines = [f"{name}: " + ", ".join(f"{int(count):,} {what}" for what, count in counts)]
    for run in filter(lambda run: run.returncode, runs):
        said = [one for one in run.stdout.splitlines() if not re.match(_NOISE, one)]
        lines += [f"  FAULT, see {directory}/log", *(f"    {one[:300]}" for one in said[-9:])]
    print("\n".join(lines), flush=True)
    return len(lines) == 1


if __name__ == "__main__":
    sys.exit(main())
