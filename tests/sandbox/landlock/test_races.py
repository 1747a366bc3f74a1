"""A tool gains nothing by swapping a path, a descriptor or a socket during a syscall."""

import os
import socket

import pytest

from sandboxd.sandbox.syscalls.seccomp import numbers
from tests.sandbox.landlock.conftest import raw_probe

pytestmark = pytest.mark.also_root


def test_swapping_a_descriptor_opens_no_terminal_of_the_machines(box):
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb"):
        assert box.probe(f"""
            import threading, time
            theirs, own = "{os.ttyname(slave)}", os.ttyname(os.openpty()[1])
            handle, spare = os.open(theirs, os.O_PATH), os.dup(0)
            def swap():
                while True:
                    os.dup2(handle, spare), os.dup2(0, spare)
            threading.Thread(target=swap, daemon=True).start()
            found, end = set(), time.monotonic() + 1
            while time.monotonic() < end:
                found.add(attempt(os.open, theirs, os.O_RDWR))
            say([sorted(found), attempt(os.open, own, os.O_RDWR)])
        """) == [["EACCES"], "ok"]


def test_swapping_a_path_reads_no_hidden_file_and_empties_no_read_only_one(box):
    """The kernel reads the path again if the supervisor leaves a syscall to it."""
    box.files({"key": "canary", "ro": "kept"})
    box.configure(read=[box.host], deny_paths=[box.host / "key"])
    found = raw_probe(
        box,
        f"""
        import time, mmap
        shared = mmap.mmap(-1, 4096)
        address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        def race(name, flags):
            paths = [f"{box.host}/{{last}}".encode().ljust(256, b"\\0") for last in (".", name)]
            if (child := os.fork()) == 0:
                while True:
                    shared[:256] = paths[0]
                    shared[:256] = paths[1]
            found, end = set(), time.monotonic() + 0.5
            while time.monotonic() < end:
                found.add(raw("openat", -100, address, flags | os.O_NOFOLLOW, mark=0x73627832))
            os.kill(child, 9)
            return "ok" in found
        say([race("key", os.O_CREAT), race("ro", os.O_TRUNC), race("ro", os.O_RDONLY)])
    """,
    )
    assert (found, (box.host / "ro").read_text()) == ([False, False, True], "kept")


@pytest.mark.parametrize("flags", [os.O_RDONLY | os.O_NOFOLLOW, os.O_ACCMODE])
def test_in_namespaces_too_swapping_a_path_empties_no_auto_run_file(process, flags):
    """There are many, since a copy covers each once the supervisor has seen its name."""
    guarded = [f"{number}/.mcp.json" for number in range(100)]
    process.files(dict.fromkeys([*guarded, "plain"], "kept"))
    process.configure(daemon="max_landlock_abi = 2", write=[process.host])
    process.probe(f"""
        import mmap
        os.chdir("{process.host}")
        shared = mmap.mmap(-1, 4096)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(shared)))
        if os.fork() == 0:
            while True:
                shared[:32] = b"/tmp/.".ljust(32, b"\\0")
                shared[:32] = shared[32:64]
        for name in {guarded}:
            shared[32:64] = name.encode().ljust(32, b"\\0")
            for _ in range(20):
                libc.close(libc.open(address, {flags} | os.O_TRUNC))
        say(os.open("plain", {flags} | os.O_TRUNC))
    """)
    assert {(process.host / one).read_text() for one in guarded} == {"kept"}
    assert (process.host / "plain").read_text() == ""


def test_a_socket_that_is_swapped_in_while_binding_does_not_become_the_tools_own(box):
    box.configure("write_auto_run = true", write=[box.host])
    exchange = next(iter(numbers(["renameat2"])))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{box.host}/theirs")
        server.listen(4096)
        assert box.probe(f"""
            import time
            os.chdir("{box.host}")
            os.link("theirs", "spare")
            connect = lambda name: attempt(socket.socket(socket.AF_UNIX).connect, name)
            if os.fork() == 0:
                while True:
                    call({exchange}, -100, b"spare", -100, b"new", 2, 0x73627831)
            end = time.monotonic() + 1
            while time.monotonic() < end:
                attempt(socket.socket(socket.AF_UNIX).bind, "new")
                attempt(os.unlink, "new"), attempt(os.unlink, "spare")
                os.link("theirs", "spare")
            own = socket.socket(socket.AF_UNIX)
            own.bind("own"), own.listen()
            say([connect("theirs"), connect("own")])
        """) == ["EACCES", "ok"]
