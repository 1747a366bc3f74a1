"""A daemon that can build no sandbox is alive, but not ready."""

import subprocess
import sys

import pytest

from tests.support import wait_until
from tests.support.tls import Site, free_port, probe

# The daemon, as in a pod: with no user namespaces, and without the syscalls that are named.
CONFINED = """
import errno, sys, pyseccomp as seccomp
from sandboxd.cli import main

rules, new_user = seccomp.SyscallFilter(seccomp.ALLOW), 0x10000000
for name in ("clone", "unshare"):
    flag = seccomp.Arg(0, seccomp.MASKED_EQ, new_user, new_user)
    rules.add_rule(seccomp.ERRNO(errno.EPERM), name, flag)
for name in ("clone3", *sys.argv[1:]):
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), name)
rules.load()
sys.argv[1:] = ["serve"]
main()
"""


@pytest.mark.parametrize(("lacking", "status"), [([], 200), (["landlock_create_ruleset"], 503)])
def test_without_namespaces_a_daemon_is_ready_only_with_landlock(
    own_daemon, tmp_path, lacking, status
):
    port = free_port()
    own_daemon.configure(Site(tmp_path).config(listen=f'probes = "127.0.0.1:{port}"'))
    command = [sys.executable, "-c", CONFINED, *lacking]
    with subprocess.Popen(command, env=own_daemon.env, stderr=subprocess.PIPE, text=True) as one:
        try:
            wait_until(lambda: own_daemon.pid or one.poll() is not None)
            found = [probe("127.0.0.1", port, path)[0] for path in ("/livez", "/readyz")]
        finally:
            one.terminate()
        log = one.stderr.read()
    assert found == [200, status], log
    assert ('"not_ready"' in log, "needs Landlock" in log) == (bool(lacking), bool(lacking))
