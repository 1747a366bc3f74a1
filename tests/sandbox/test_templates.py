"""Calls that resume a template are as fresh and as confined as any other sandbox."""

import json
import textwrap

import psutil
import pytest

from sandboxd.client import control
from tests.daemon.load import alive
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


def is_preloaded(result):
    return "preload" in result.report.enforced.layers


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
    assert is_preloaded(first)
    lines = first.text.splitlines()[:3]
    assert lines[1:] == ["[] [False, False, False] 2", "[1] [True, True, True] 3"]
    assert second.text.splitlines()[:3] == lines  # the import ran once


def test_each_call_has_its_own_random_state(preloading):
    run = preloading("import random, ssl; ssl.RAND_bytes(1)", also=["numpy.random"])
    code = """
        import numpy, random, ssl
        print(random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex())
    """
    first, second = run(code), run(code)
    assert is_preloaded(first)
    assert len({*first.text.split(), *second.text.split()}) == 6


@pytest.mark.parametrize(
    ("source", "draws"), [("rng = random; rng.seed(1)", 1), ("rng = random.default_rng()", 2)]
)
def test_a_numpy_generator_that_an_import_made_draws_as_outside(preloading, source, draws):
    run = preloading(f"from numpy import random; {source}")
    code = "import loaded; print(loaded.rng.random())"
    assert len({run(code).check().text.split()[0] for _ in range(2)}) == draws


def test_a_preloaded_call_is_confined_and_limited_like_any_sandbox(preloading):
    run = preloading("", 'limits.memory = "64MiB"')
    result = run("""
        import ctypes, os
        status = open("/proc/self/status").read()
        print(sorted(os.listdir("/proc/self/fd")), ctypes.CDLL(None).unshare(0x10000000))
        print("CapBnd:\\t0000000000000000" in status, os.access("/proc/self/exe", os.W_OK))
    """)
    assert result.text.splitlines()[:2] == ["['0', '1', '2', '3'] -1", "True False"]
    assert [denial.target for denial in result.report.denials] == ["unshare"]
    hog = run("import time; held = bytearray(b'x') * (200 << 20); time.sleep(20)")
    assert (is_preloaded(hog), hog.report.outcome) == (True, "out_of_memory")
    assert run("print(1)").text == "1\n"


def test_a_preloaded_call_ends_as_python_does(preloading):
    run = preloading("")
    result = run("""
        import atexit
        atexit.register(print, "at exit")
        file = open("out/a.txt", "w")
        file.write("unflushed")
        raise SystemExit(3)
    """)
    assert (is_preloaded(result), result.report.exit_code) == (True, 3)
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
            """,
            f'network = ["localhost:{allowed.port}"]\ndeny_paths = ["{host}/code/.env"]',
        )
        result = run(f"import loaded, os; print(loaded.loot, os.path.exists('{host}/secret'))")
        assert is_preloaded(result)
        assert result.text.endswith("tried\\n' False\n")
        assert "canary" not in result.text
        assert allowed.requests
        assert not other.requests


def test_an_import_has_no_more_rights_than_a_call_and_sees_none(preloading, daemon):
    look = """
        import ctypes, os
        status = open("/proc/self/status").read()
        rights = [line for line in status.splitlines() if line.startswith(("Cap", "Seccomp"))]
        rights.append(ctypes.CDLL(None).unshare(0x10000000))
    """
    result = preloading(look)(f"{look}\n        import loaded; print(loaded.rights == rights)")
    assert (is_preloaded(result), result.text.split()[0]) == (True, "True")
    running = [one.cmdline() for one in alive(psutil.Process(daemon.pid).children(recursive=True))]
    assert not [words for words in running if "preloader.py" in str(words)]


def test_a_resumed_program_can_do_what_any_other_can(preloading):
    code = """
        import hashlib, multiprocessing, os, signal, sqlite3, subprocess, sys, threading, time
        import loaded
        print(loaded.mask == os.umask(0), time.time() > loaded.began, os.getpid(), sys.argv)
        signal.raise_signal(signal.SIGUSR1)
        grown = [bytes(1000) for _ in range(50_000)]
        loaded.big += bytes(1 << 20)
        del grown
        sys.setrecursionlimit(10_000)
        deep = lambda n: n and list(map(deep, [n - 1]))[0] + 1
        thread = threading.Thread(target=lambda: print(threading.get_native_id() > os.getpid()))
        thread.start(), thread.join()
        print(deep(400), len(loaded.big), sqlite3.connect("").execute("SELECT 1").fetchone())
        print(subprocess.check_output([sys.executable, "-c", "print(6 * 7)"]), flush=True)
        if (child := os.fork()) == 0:
            os._exit(7)
        print(os.waitpid(child, 0)[1] >> 8, threading.main_thread().native_id == os.getpid())
    """
    source = """
        import os, signal, time
        os.umask(mask := 0o27)
        began, big = time.time(), bytearray(b"x" * (1 << 20))
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
    """
    result = preloading(source)(code)
    assert is_preloaded(result)
    expected = ["True True 2 ['-']", "handled", "True", "400 2097152 (1,)", "b'42\\n'", "7 True"]
    assert result.text.splitlines() == expected


def test_a_changed_data_file_retires_the_template(preloading, process):
    data = process.files({"code/data": "old"}) / "code/data"
    run = preloading(f"import pathlib; value = pathlib.Path('{data}').read_text()")
    assert run("import loaded; print(loaded.value)").text == "old\n"
    data.write_text("new")
    assert run("import loaded; print(loaded.value)").text == "new\n"


def test_a_changed_source_retires_the_template(preloading, process):
    run = preloading("value = 1")
    assert run("import loaded; print(loaded.value)").text == "1\n"
    process.files({"code/loaded.py": "value = 22"})
    result = run("import loaded; print(loaded.value)")
    assert (is_preloaded(result), result.text) == (True, "22\n")


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "thread"),
        ("log = open('/tmp/log', 'w')", "/tmp/log"),
        ("import mmap; shared = mmap.mmap(-1, 4096)", "shared memory"),
    ],
)
def test_what_cannot_be_preloaded_starts_the_ordinary_way(preloading, daemon, source, why):
    result = preloading(source)("import loaded; print('ran')")
    assert (is_preloaded(result), result.text[:3]) == (False, "ran")
    assert why in status(daemon)


def test_a_write_grant_is_guarded_from_an_import_and_from_a_call(preloading, process):
    work = process.files({"work/a": ""}) / "work"
    writes = f"open('{work}/b', 'w'); open('{work}/.envrc', 'w').write('trap')"
    assert is_preloaded(preloading("", f'write = ["{work}"]')(writes).check())
    assert not is_preloaded(preloading(writes, f'write = ["{work}"]')("import loaded").check())
    assert "writes to a grant" in status(process.daemon)
    assert sorted(path.name for path in work.iterdir()) == ["a", "b"]
