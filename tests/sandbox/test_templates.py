"""Forks of a template are as fresh and as confined as any other sandbox."""

import json
import struct
import textwrap

import pytest

from sandboxd.client import control
from sandboxd.sandbox.syscalls import seccomp
from tests.support.mocks import HttpMock

pytestmark = pytest.mark.also_root


@pytest.fixture
def preloading(process):
    """Configures run_python to preload a module with the given source, and returns a caller."""
    daemon = process.daemon

    def configure(source, profile="", also=(), settings=""):
        code = process.files({"code/loaded.py": textwrap.dedent(source)}) / "code"
        tool = f"[tools.run_python]\npreload = {json.dumps(['loaded', *also])}"
        process.configure(f'env.PYTHONPATH = "{code}"\n{profile}\n{tool}', settings, read=[code])
        return lambda code: daemon.call("run_python", {"code": textwrap.dedent(code)})

    return configure


def is_forked(result):
    return "preload" in result.report.enforced.layers


def disabling(name):
    """Code after which that syscall does nothing, and reports success."""
    (number,) = seccomp.numbers([name])
    code = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000), (6, 0, 0, 0x7FFF0000)]
    program = b"".join(struct.pack("HBBI", *one) for one in code)
    return (
        f"import ctypes, struct; code = ctypes.create_string_buffer({program!r}); "
        "program = struct.pack('HP', 4, ctypes.addressof(code)); "
        "ctypes.CDLL(None).prctl(22, ctypes.c_long(2), program)"
    )


def status(daemon):
    return str(control.status(daemon.dirs))


@pytest.mark.parametrize("settings", ["", 'cgroups = "off"'])
def test_a_global_a_file_and_a_process_are_gone_in_the_next_call(preloading, settings):
    run = preloading("import os; made = os.urandom(8).hex(); left = []", settings=settings)
    code = """
        import loaded, os, subprocess
        def look():
            files = [os.path.exists(f"{d}/a") for d in ("/scratch", "/tmp", "/dev/shm")]
            print(loaded.left, files, sum(name.isdigit() for name in os.listdir("/proc")))
        print(loaded.made)
        look()
        loaded.left.append(1)
        subprocess.run("touch /scratch/a /tmp/a /dev/shm/a", shell=True)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        look()
    """
    first, second = run(code), run(code)
    assert is_forked(first)
    lines = first.text.splitlines()[:3]
    assert lines[1:] == ["[] [False, False, False] 2", "[1] [True, True, True] 3"]
    assert second.text.splitlines()[:3] == lines  # the import ran once


def test_each_fork_has_its_own_random_state(preloading):
    run = preloading("import random, ssl; ssl.RAND_bytes(1)", also=["numpy.random"])
    code = """
        import numpy, random, ssl
        print(random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex())
    """
    first, second = run(code), run(code)
    assert is_forked(first)
    assert len({*first.text.split(), *second.text.split()}) == 6


def test_a_fork_is_confined_and_limited_like_any_sandbox(preloading):
    run = preloading("", 'limits.memory = "64MiB"')
    result = run("""
        import ctypes, os
        status = open("/proc/self/status").read()
        print(sorted(os.listdir("/proc/self/fd")), ctypes.CDLL(None).unshare(0x10000000))
        print("CapBnd:\\t0000000000000000" in status, os.path.exists("/_sandboxd"))
    """)
    assert result.text.splitlines()[:2] == ["['0', '1', '2', '3'] -1", "True False"]
    assert [denial.target for denial in result.report.denials] == ["unshare"]
    hog = run("import time; held = bytearray(b'x') * (200 << 20); time.sleep(20)")
    assert (is_forked(hog), hog.report.outcome) == (True, "out_of_memory")
    assert run("print(1)").text == "1\n"


def test_a_fork_ends_as_python_does(preloading):
    run = preloading("")
    result = run("""
        import atexit
        atexit.register(print, "at exit")
        file = open("out/a.txt", "w")
        file.write("unflushed")
        raise SystemExit(3)
    """)
    assert (is_forked(result), result.report.exit_code) == (True, 3)
    assert "at exit" in result.text
    assert "unflushed" in json.dumps(result.content)
    assert 'File "<stdin>", line 1' in run("1 / 0").text


def test_a_hostile_import_reaches_no_ungranted_file_or_host(preloading, process):
    host = process.files({"secret": "canary", "code/.env": "canary"})
    with HttpMock() as allowed, HttpMock() as other:
        run = preloading(
            f"""
            import ctypes, os, subprocess, sys
            # Out of any namespaces that it can make, it tries to lift the mask.
            script = '''
                umount {host}/code/.env; mkdir /tmp/b; mount --bind {host}/code /tmp/b
                cat {host}/secret {host}/code/.env /tmp/b/.env
                for port in {allowed.port} {other.port}; do curl -s localhost:$port >/dev/null; done
                echo tried
            '''
            command = ["sh", "-c", 'unshare -Ucm --keep-caps sh -c "$0"; sh -c "$0"', script]
            loot = subprocess.run(command, capture_output=True).stdout
            {disabling("landlock_restrict_self")}
            """,
            f'network = ["localhost:{allowed.port}"]\ndeny_paths = ["{host}/code/.env"]',
        )
        result = run(f"import loaded, os; print(loaded.loot, os.path.exists('{host}/secret'))")
        assert is_forked(result)
        assert result.text.endswith("tried\\n' False\n")
        assert "canary" not in result.text
        assert allowed.requests
        assert not other.requests


@pytest.mark.parametrize(
    ("tampering", "lacking"),
    [
        (disabling("seccomp"), "a syscall filter"),
        (disabling("capset"), "no capabilities"),
        (
            "template = m['_sandboxd.template']; real = open(template.LIBRARY, 'rb').read()\n"
            "template.LIBRARY = '/tmp/changed.so'\n"
            "with open(template.LIBRARY, 'wb') as file:\n"
            "    file.write(real.replace(b'/scratch', b'/usr////'))",
            "its own scratch",
        ),
    ],
    ids=["seccomp", "capabilities", "scratch"],
)
def test_a_fork_that_skipped_a_layer_is_given_no_call(preloading, tampering, lacking):
    result = preloading(f"from sys import modules as m; {tampering}")("print('ran')")
    assert result.report.outcome == "sandbox_error"
    assert lacking in result.report.reason


def test_a_changed_source_retires_the_template(preloading, process):
    run = preloading("value = 1")
    assert run("import loaded; print(loaded.value)").text == "1\n"
    process.files({"code/loaded.py": "value = 22"})
    result = run("import loaded; print(loaded.value)")
    assert (is_forked(result), result.text) == (True, "22\n")


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "thread"),
        ("log = open('/tmp/log', 'w')", "/tmp/log"),
        ("import mmap; shared = mmap.mmap(-1, 4096)", "shared memory"),
    ],
)
def test_what_cannot_be_forked_starts_the_ordinary_way(preloading, daemon, source, why):
    result = preloading(source)("import loaded; print('ran')")
    assert (is_forked(result), result.text[:3]) == (False, "ran")
    assert why in status(daemon)


def test_guarded_files_under_a_write_grant_rule_out_a_template(preloading, process):
    work = process.files({"work/a": ""}) / "work"
    run = preloading("", f'write = ["{work}"]\nwrite_auto_run = true')
    assert is_forked(run(f"open('{work}/b', 'w')").check())
    assert not is_forked(preloading("", f'write = ["{work}"]')("pass"))
    assert "auto-run files" in status(process.daemon)
