"""Ctrl-C ends `sandboxd run` at once, also before its command has begun."""

import signal
import socket
import subprocess

import pytest

from sandboxd.client import control
from tests.support import wait_until
from tests.support.daemon import BIN


def run(env, *words):
    command = [BIN / "sandboxd", "run", *words]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_while_it_looks_for_a_daemon(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = {"SANDBOXD_ADDRESS": f"127.0.0.1:{silent.getsockname()[1]}"}
        with run(site.elsewhere.env | site.env | address, "true") as looking, silent.accept()[0]:
            looking.send_signal(signal.SIGINT)
            assert looking.wait(30) == -signal.SIGINT


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [True, False])
def test_while_it_waits_in_the_queue(site, is_remote):
    def count(key):
        return control.status(site.daemon.dirs)[key]

    site.configure("[daemon]\nmax_calls = 1\n[clients.default]")
    env = site.elsewhere.env | site.env if is_remote else site.daemon.env
    with run(env, "sh", "-c", "echo; cat") as first:
        first.stdout.readline()
        with run(env, "cat") as patient, run(env, "true") as interrupted:
            try:
                patient.stdin.write(b"kept")
                patient.stdin.close()
                wait_until(lambda: count("queued_calls") == 2)
                interrupted.send_signal(signal.SIGINT)
                assert interrupted.wait(10) == -signal.SIGINT
            finally:
                first.stdin.close()
            assert patient.stdout.read() == b"kept"
