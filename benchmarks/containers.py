"""A call of `true` in a container, against `docker run` on the same engine and image."""

import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.frame import sandboxed, spawn
from tests.support import engine

OURS, THEIRS = "sandboxd, container", "docker run --rm --network none"


def run(bench):
    if os.geteuid() or not engine.BASE_TAR.exists():
        bench.absent("a private Docker engine, which only root can start")
        return
    with (
        tempfile.TemporaryDirectory(prefix="engine-") as directory,
        engine.start("docker", Path(directory)) as docker,
        bench.daemon(docker.config + docker.profile()) as daemon,
    ):
        # The client that came with the engine.
        client = shutil.which("docker", path="/usr/bin")
        command = [client, "run", "--rm", "--network", "none", docker.image, "true"]
        contestants = {
            THEIRS: spawn(command, env=docker.env),
            OURS: sandboxed(daemon.client(), ["true"]),
        }
        paced = bench.compare("A call every second", contestants, rounds=4, calls=5, pause=1.0)
        ratio = paced[OURS].median / paced[THEIRS].median
        bench.target("container call / docker run, a call every second", ratio, at_most=0.1)
        # Long turns, so that the few parked containers are soon used up.
        bench.compare("Back to back", contestants, rounds=2, calls=20)
