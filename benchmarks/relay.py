"""The gateway's throughput, added latency and memory, beside a direct connection."""

import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.frame import sandboxed, spawn
from tests.support.mocks import HttpMock, write_authority

MIB = 2**20
_BLOCK = bytes(range(256)) * 4096


def run(bench):
    if not shutil.which("curl"):
        bench.absent("curl")
        return
    routes = {"/big": _download}
    with (
        tempfile.TemporaryDirectory() as directory,
        HttpMock(routes, tls=["127.0.0.1"]) as mock,
        HttpMock(routes) as plain,
    ):
        authority, token = write_authority(directory), Path(directory, "token")
        token.write_text("0123456789abcdef0123456789abcdef")
        config = f"""
            [profiles.relayed]
            network = ["localhost:{mock.port}", "localhost:{plain.port}"]
            authorities = ["{authority}"]
            limits = {{ time = "10min", cpu_time = "10min" }}
            [profiles.inspected]
            extends = "relayed"
            secrets.TOKEN = {{ file = "{token}", hosts = ["localhost"] }}
            requests.localhost = ["GET /**"]
        """
        with bench.daemon(config) as daemon:
            client = daemon.client()

            def ways(path, *options):
                # Each curl loads one authority, since the whole bundle takes it tens of ms.
                curl = [
                    "curl",
                    "-fsS",
                    "-o",
                    "/dev/null",
                    *options,
                    mock.url(path=path),
                    "--cacert",
                ]
                inside = [*curl, "/etc/sandboxd-trust/extra.pem"]
                return {
                    "direct": spawn([*curl, authority]),
                    "relayed": sandboxed(client, inside, profile="relayed"),
                    "inspected": sandboxed(client, inside, profile="inspected"),
                }

            _plain_download(bench, client, plain.url(path=f"/big?{bench.size(500, 8)}"))
            _throughput(bench, ways)
            _latency(bench, ways, "on one connection")
            _latency(bench, ways, "each on a new connection", "-H", "Connection: close")
        # A new daemon, whose heap has not already grown to hold a download.
        with bench.daemon(config) as daemon:
            client = daemon.client()
            _large_download(bench, ways, psutil.Process(daemon.pid), sandboxed(client, ["true"]))


def _download(exchange):
    mebibytes = int(exchange.path.partition("?")[2])
    exchange.reply(headers={"Content-Length": mebibytes * MIB})
    for _ in range(mebibytes):
        exchange.wfile.write(_BLOCK)


def _plain_download(bench, client, url):
    curl = ["curl", "-fsS", "-o", "/dev/null", url]
    contestants = {"direct": spawn(curl), "sandboxd": sandboxed(client, curl, profile="relayed")}
    timings = bench.compare("curl fetches a large file over plain HTTP", contestants, rounds=7)
    bench.ratio("a plain download", timings, "direct", at_most=2)


def _throughput(bench, ways):
    size = bench.size(256, 8)
    timings = bench.compare(f"curl fetches {size} MiB over TLS", ways(f"/big?{size}"), rounds=5)
    for name, timing in timings.items():
        bench.figure(f"throughput, {name}", 1000 * size / timing.median, "MiB/s")


def _latency(bench, ways, how, *options):
    count = bench.size(300, 5)
    title = f"curl makes {count} small requests over TLS, {how}"
    timings = bench.compare(title, ways(f"/?[1-{count}]", *options), rounds=5)
    for name in ("relayed", "inspected"):
        added = (timings[name].median - timings["direct"].median) / count
        bench.figure(f"added to each request, {name}", added, "ms")


def _large_download(bench, ways, daemon, other_call):
    size = bench.size(1024, 32)
    print(f"\nA download of {size} MiB, with calls of `true` beside it")
    for name in ("relayed", "inspected"):
        ways("/")[name]()  # loads the code, which is no part of the download's cost
        alone = statistics.median(_timed(other_call) for _ in range(bench.size(30, 3)))
        before = peak = daemon.memory_info().rss
        beside = []
        with ThreadPoolExecutor() as pool:
            download = pool.submit(ways(f"/big?{size}")[name])
            while not (beside and download.done()):
                beside.append(_timed(other_call))
                peak = max(peak, daemon.memory_info().rss)
            download.result()
        bench.target(f"daemon's growth in MiB, {name}", (peak - before) / MIB, at_most=20)
        bench.figure(f"median call alone, {name}", alone, "ms")
        bench.figure(f"median call beside it, {name}", statistics.median(beside), "ms")
        bench.figure(f"slowest call beside it, {name}", max(beside), "ms")


def _timed(call):
    time.sleep(0.02)
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)
