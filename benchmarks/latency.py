"""What one call of `true` costs, beside other sandboxes."""

import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import chart, peers
from benchmarks.frame import sandboxed, spawn
from tests.support.daemon import BIN

CALLERS = 8
IMPORT_GRPC = 'python -c "import grpc"'


def run(bench):
    names = ("bare spawn", "bubblewrap", "sandlock", *peers.SLOW)
    with bench.daemon() as daemon, peers.installed(bench, *names) as others:
        client = daemon.client()
        print("  layers:", ", ".join(client.run([peers.TRUE]).check().report.enforced.layers))
        everyone = {"sandboxd": sandboxed(client, [peers.TRUE])} | others
        _spaced(bench, everyone)
        _back_to_back(bench, {n: c for n, c in everyone.items() if n not in peers.SLOW})
        _concurrent(bench, _among(everyone, "sandboxd", "bare spawn", "bubblewrap"))
        command = spawn([BIN / "sandboxd", "run", "--", "true"], env=daemon.env, cwd=daemon.project)
        import_grpc = spawn([sys.executable, "-c", "import grpc"], env=daemon.env)
        processes = {"sandboxd": command, IMPORT_GRPC: import_grpc}
        _whole_process(bench, processes | _among(others, "sandbox-runtime"))


def _spaced(bench, contestants):
    title = "`true`, 20 ms between calls"
    times = bench.compare(title, contestants, rounds=20, calls=25, pause=0.02, slow=peers.SLOW)
    bench.ratio("spaced", times, "bubblewrap", at_most=0.6)
    bench.ratio("spaced", times, "sandlock", at_most=1)
    ours = times["sandboxd"]
    bench.target("spaced, p99 over median", ours.p99 / ours.median, at_most=3)
    if not bench.quick:
        chart.draw(times, bench.chart)


def _back_to_back(bench, contestants):
    times = bench.compare("`true`, back to back", contestants, rounds=10, calls=100)
    bench.ratio("back to back", times, "bubblewrap", at_most=1)


def _concurrent(bench, contestants):
    calls = bench.size(400, 2 * CALLERS)
    with ThreadPoolExecutor(CALLERS) as threads:

        def batch(call):
            return lambda: list(threads.map(lambda _: call(), range(calls)))

        batches = {name: batch(call) for name, call in contestants.items()}
        times = bench.compare(f"{calls} calls of `true` from {CALLERS} threads", batches, rounds=5)
    rates = {name: 1000 * calls / timing.median for name, timing in times.items()}
    for name, rate in rates.items():
        bench.figure(name, rate, "calls/s")
    if "bubblewrap" in rates:
        share = rates["sandboxd"] / rates["bubblewrap"]
        bench.target(f"{CALLERS} callers, rate over bubblewrap's", share, at_least=0.75)


def _whole_process(bench, contestants):
    times = bench.compare("`sandboxd run -- true` as a whole process", contestants, rounds=20)
    bench.ratio("whole process", times, IMPORT_GRPC, at_most=0.5)
    bench.ratio("whole process", times, "sandbox-runtime", at_most=0.5)


def _among(contestants, *names):
    return {name: contestants[name] for name in names if name in contestants}
