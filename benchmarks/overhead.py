"""Real work inside a sandbox, beside the same work outside."""

import shutil

from benchmarks.frame import sandboxed, spawn

FUNCTION = """
long f{n}(long *a, int count) {{
    long sum = {n};
    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++) sum += a[i] % (j + {n} + 1) > 3 ? a[j] * i : a[i] ^ sum;
    return sum;
}}
"""


def run(bench):
    with bench.daemon() as daemon:
        if shutil.which("gcc"):
            for file in range(bench.size(20, 2)):
                functions = (FUNCTION.format(n=n) for n in range(20))
                (daemon.project / f"{file}.c").write_text(
                    "".join(["#include <stdio.h>", *functions])
                )
            _compare(bench, daemon, "compile", "gcc -O2 -c *.c")
        else:
            bench.absent("gcc")

        for number in range(bench.size(50_000, 500)):
            file = daemon.project / f"tree/{number % 25}/{number % 500}/{number}.txt"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"line {number}\n" * 100)
        _compare(bench, daemon, "walk", "grep -rlx 'line 7' tree")


def _compare(bench, daemon, what, script):
    argv = ["sh", "-c", script]
    # The locale changes grep's speed, so both sides get the same.
    env = {"LC_ALL": "C", "PATH": "/usr/bin:/bin"}
    contestants = {
        "sandboxd": sandboxed(daemon.client(), argv, profile="project", env=env),
        "bare spawn": spawn(argv, cwd=daemon.project, env=env),
    }
    times = bench.compare(f"{what}: `{script}`", contestants, rounds=21)
    bench.ratio(what, times, "bare spawn", at_most=1.05)
