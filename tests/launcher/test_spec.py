"""Specs, as the real launcher reads them."""

import errno
import os
import stat
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.launcher import PROGRAM, protocol
from sandboxd.launcher.spec import encode
from sandboxd.policy.syscalls import SyscallPolicy
from sandboxd.sandbox.native import launch_spec
from sandboxd.sandbox.native.launcher_client import Launcher, packet_pair
from sandboxd.sandbox.syscalls.seccomp import compile_filter

pytestmark = pytest.mark.also_root

names = st.binary(min_size=1, max_size=20).filter(lambda name: not {0, 47} & set(name))
paths = names.map(lambda name: os.fsdecode(b"/-" + name))


def spec(**changes):
    return launch_spec.empty(compile_filter(SyscallPolicy())) | changes


def launch(payload, stack):
    """The first packet, and the sandbox's root if it was built."""
    launcher = Launcher(PROGRAM)
    stack.callback(launcher.close)
    (control, theirs), (_, start) = (map(stack.enter_context, packet_pair()) for _ in range(2))
    with theirs:
        launcher.ask(payload, [theirs.fileno(), start.fileno(), 2, 2, 2])
    control.settimeout(60)
    packet, fds = protocol.receive(control)
    for fd in fds:
        stack.callback(os.close, fd)
    return packet, fds and f"/proc/self/fd/{fds[4]}/.."


@settings(max_examples=15, deadline=None)
@given(
    st.dictionaries(paths, st.binary(max_size=20), max_size=3), paths, st.sets(st.integers(54, 99))
)
def test_any_name_and_content_arrives_as_it_was_sent(files, destination, ports):
    with ExitStack() as stack:
        sent = spec(files=files, links={"/link": destination}, ports=list(ports))
        packet, root = launch(encode(sent), stack)
        assert packet.split()[:2] == [b"ready", b"%d" % len(ports)]
        assert os.readlink(f"{root}/link") == destination
        for path, content in files.items():
            with open(root + path, "rb") as file:
                assert file.read() == content


@pytest.mark.parametrize(
    "damage",
    [
        lambda payload: payload[:-1],
        lambda payload: payload[:100],
        lambda payload: payload + b"\1\0\0\0x\0",
        lambda payload: b"\xff" * 4 + payload[4:],
        lambda payload: payload.replace(b"/scratch", b"/scr\0tch"),
    ],
)
def test_a_malformed_spec_builds_nothing(damage):
    with ExitStack() as stack:
        packet, root = launch(damage(encode(spec())), stack)
    assert packet.endswith(b"its spec is malformed")
    assert not root


@pytest.mark.parametrize(("source", "is_built"), [("a", True), ("link/a", False), ("b", False)])
def test_what_is_mounted_is_the_very_file_that_was_planned_for(tmp_path, source, is_built):
    (tmp_path / "a").touch()
    (tmp_path / "b").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    planned = (tmp_path / "a").stat()
    bind = {"target": "/a", "origin": "host", "source": f"{tmp_path}/{source}", "access": "read"}
    bind |= {"mode": stat.S_IFREG, "identity": (planned.st_dev, planned.st_ino)}
    with ExitStack() as stack:
        packet, _ = launch(encode(spec(binds=[bind | {"owner": None, "overlay": ""}])), stack)
    assert packet.startswith(b"ready" if is_built else b"error %d " % errno.ESTALE)
