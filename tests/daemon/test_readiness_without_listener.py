"""Readiness where another program has the machine's seccomp listener, as under WSL2."""

import subprocess
import sys

import pytest

from sandboxd.base.errors import HostError
from tests.support import wait_until
from tests.support.tls import Site, free_port, probe

WITHOUT_LISTENER = """
import sys, pyseccomp as seccomp
from sandboxd.cli import main

rules = seccomp.SyscallFilter(seccomp.ALLOW)
rules.add_rule(seccomp.NOTIFY, "acct")
rules.load()
sys.argv[1:] = ["serve"]
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "status"), [("process", 200), ("landlock", 503)])
def test_a_daemon_is_ready_only_if_a_call_can_run(own_daemon, tmp_path, backend, status):
    port = free_port()
    config = Site(tmp_path).config(listen=f'probes = "127.0.0.1:{port}"')
    own_daemon.configure(f'{config}\n[profiles.default]\nbackend = "{backend}"')
    command = [sys.executable, "-c", WITHOUT_LISTENER]
    with subprocess.Popen(command, env=own_daemon.env, stderr=subprocess.PIPE, text=True) as one:
        try:
            wait_until(lambda: own_daemon.pid or one.poll() is not None)
            found = probe("127.0.0.1", port, "/readyz")[0]
            try:
                refusal = own_daemon.run(["true"]).report.reason or ""
            except HostError as error:
                refusal = str(error)
        finally:
            one.terminate()
        log = one.stderr.read()
    assert ("needs a seccomp listener" in refusal) == (status == 503), refusal
    assert (found, '"not_ready"' in log) == (status, status == 503), log
