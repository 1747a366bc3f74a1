"""What the landlock back end costs: one call beside sandlock's, and work that opens many files."""

from benchmarks import peers
from benchmarks.frame import sandboxed, spawn

IMPORTS = ["/usr/bin/python3", "-c", "import asyncio, json, ssl, unittest"]


def run(bench):
    config = '[profiles.default]\nbackend = "landlock"'
    with bench.daemon(config) as daemon, peers.installed(bench, "sandlock") as others:
        client = daemon.client()
        contestants = {"sandboxd": sandboxed(client, [peers.TRUE])} | others
        title = "`true` without namespaces, 50 ms between calls"
        times = bench.compare(title, contestants, rounds=8, calls=15, pause=0.05)
        bench.ratio("without namespaces", times, "sandlock", at_most=1)
        contestants = {"bare spawn": spawn(IMPORTS), "sandboxd": sandboxed(client, IMPORTS)}
        bench.compare("Python starts and imports", contestants, rounds=5, calls=3, pause=0.05)
