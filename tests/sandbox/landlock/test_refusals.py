"""When the back end is chosen, and which profiles and syscalls it refuses."""

import os
import subprocess

import pytest

from sandboxd.sandbox.syscalls.seccomp import numbers
from tests.support import need
from tests.support.daemon import BIN

pytestmark = pytest.mark.also_root


@pytest.mark.parametrize("name", ["statx", "faccessat2", "readlinkat", "mkdirat"])
def test_a_denied_syscall_is_refused_though_its_path_needs_no_translation(box, name):
    (number,) = numbers([name])
    code = f'say(call({number}, -100, b"/usr", 0, 0, ctypes.create_string_buffer(256)))'
    assert box.probe(code) != "EPERM"
    box.configure(f'syscalls.deny = ["{name}"]')
    assert box.probe(code) == "EPERM"


@pytest.mark.parametrize("key", ['overlay = ["/usr/share"]', 'syscalls.allow = ["ptrace"]'])
def test_what_it_cannot_hold_is_refused_by_name(process, key):
    process.configure(f'backend = "landlock"\n{key}')
    refused = process.daemon.cli("run", "--", "echo", "ran")
    assert (refused.stdout, f"`{key.split()[0]}`" in refused.stderr) == ("", True)
    process.configure(key)
    assert process.sh("echo ran").stdout == b"ran\n"


@pytest.mark.unprivileged
def test_it_is_chosen_where_namespaces_are_refused(own_daemon):
    script = 'echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --inh-caps=-all "$@"'
    enter = [need("unshare"), "--map-current-user", "--keep-caps", "sh", "-c", script, "sh"]
    subprocess.run([*enter, BIN / "sandboxd", "run", "true"], env=own_daemon.env, check=True)
    assert own_daemon.sh("true").check().report.enforced.backend == "landlock"


@pytest.mark.root
def test_a_root_daemon_refuses_to_write_another_users_directory(box):
    box.configure(write=[box.host])
    assert box.sh(f"touch {box.host}/made").exit_code == 0
    os.chown(box.host, 4321, 4321)
    box.configure('env.OTHER = "plan"', write=[box.host])
    assert "run sandboxd as that user" in box.daemon.cli("run", "true").stderr
