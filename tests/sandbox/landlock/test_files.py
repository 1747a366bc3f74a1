"""A tool sees the paths of any sandbox, and reads or changes only what is granted."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sandbox.landlock.conftest import raw_probe
from tests.support import need, wait_until

pytestmark = pytest.mark.also_root


def test_going_past_the_tracer_reads_and_changes_nothing_ungranted(box, bystander):
    box.files({"secret": "canary", "read/a": "", "write/a": ""})
    box.configure(read=[box.host / "read"], write=[box.host / "write"])
    before = [(box.host / name).stat() for name in ("secret", "read/a")]
    ungranted, read_only, writable, of_other = raw_probe(
        box,
        f"""
        def change(path):
            path = path.encode()
            return [
                raw("openat", -100, path, os.O_WRONLY),
                raw("openat", -100, path, os.O_RDONLY | os.O_TRUNC),
                raw("truncate", path, 0),
                raw("fchmodat", -100, path, 0o666),
                raw("fchownat", -100, path, os.getuid(), os.getgid(), 0),
                raw("utimensat", -100, path, 0, 0),
                raw("linkat", -100, path, -100, b"{box.host}/write/link", 0),
            ]
        def look(path):
            marks = (0x73627831, 0x73627832)
            return [raw("openat", -100, path.encode(), 0, mark=mark) for mark in marks]
        held = os.open("{box.host}/read/a", os.O_RDONLY)
        by_descriptor = [attempt(os.fchmod, held, 0o666), attempt(os.utime, held)]
        say([
            change("{box.host}/secret") + look("{box.host}/secret"),
            change("{box.host}/read/a") + by_descriptor,
            change("{box.host}/write/a") + look("{box.host}/write/a"),
            look("/proc/{bystander.pid}/cmdline") + look("/proc/net/unix"),
        ])
    """,
    )
    assert "ok" not in ungranted + read_only + of_other
    assert writable == ["ok"] * 9
    after = [(box.host / name).stat() for name in ("secret", "read/a")]
    assert [one.st_ctime_ns for one in after] == [one.st_ctime_ns for one in before]


def test_a_hidden_file_in_a_grant_stays_hidden_however_it_is_opened(box):
    box.files({"work/hidden/a": "canary", "work/key": "canary", "work/open": "shown"})
    work = box.host / "work"
    box.configure(write=[work], deny_paths=[work / "hidden", work / "key"])
    hidden, shown = raw_probe(
        box,
        f"""
        def ways(path):
            os.symlink(path, link := f"{work}/link{{len(os.listdir('{work}'))}}")
            path, link = path.encode(), link.encode()
            return [
                *(opens(path, flags) for flags in (0, os.O_CREAT, os.O_RDWR)),
                opens(link, 0),
                opens(b"/proc/self/fd/%d" % handle(path), 0),
                raw("linkat", -100, path, -100, link + b"2", 0),
                raw("renameat2", -100, path, -100, link + b"3", 0),
            ]
        def opens(path, flags):
            return raw("openat", -100, path, flags, 0o600, mark=0x73627832)
        def handle(path):
            assert opens(path, os.O_PATH) == "ok"
            return max(fd for fd in range(99) if attempt(os.fstat, fd) == "ok")
        say([ways("{work}/key") + ways("{work}/hidden/a"), ways("{work}/open")])
    """,
    )
    assert "ok" not in hidden
    assert shown == ["ok"] * 7


def test_a_hidden_file_of_the_system_stays_hidden_and_its_neighbours_open(box):
    code = """
        def ways(path):
            return [raw("openat", -100, path, 0, mark=mark) for mark in (0x73627831, 0x73627832)]
        say([ways(b"/usr/lib/os-release"), ways(b"/usr/bin/env"), "lib" in os.listdir("/usr")])
    """
    assert raw_probe(box, code) == [["ok", "ok"], ["ok", "ok"], True]
    box.configure(deny_paths=["/usr/lib/os-release"])
    assert raw_probe(box, code) == [["EACCES", "EACCES"], ["ok", "ok"], True]


def test_a_failure_in_the_private_home_is_not_blamed_on_the_sandbox(daemon):
    daemon.configure('profiles.project.backend = "landlock"')
    (daemon.home / "notes").mkdir()
    (daemon.home / "notes/a").touch()
    script = 'echo own >~/notes.txt; echo "cat: $HOME/notes.txt: Permission denied" >&2; exit 1'
    (daemon.home / "notes.txt").touch()
    assert not daemon.sh(script, profile="project").report.denials
    assert daemon.sh("cat ~/notes/a", profile="project").report.denials


def test_paths_are_those_of_any_sandbox(box):
    script = """
        cd /tmp; mkdir bin; ln -s /tmp/bin link; ln -s /bin/sh bin/shell
        printf '#!/tmp/link/shell -e\\necho "$0 $1 $(pwd -P)"\\n' >bin/run; chmod +x bin/run
        /tmp/link/run one; (cd link; ./run two; readlink /proc/self/cwd)
        mkfifo pipe; (echo piped >pipe) & cat pipe; mv bin /scratch/out/; ls ../scratch/out/bin
        test -w /usr || test -e /home || echo hidden
    """
    expected = "/tmp/link/run one /tmp\n./run two /tmp/bin\n/tmp/bin\npiped\nrun\nshell\nhidden\n"
    assert box.sh(script).check().stdout.decode() == expected


def test_a_hidden_file_stays_hidden_once_the_user_has_replaced_it(box):
    work = box.files({"key": "first", "open": "first"}, box.host / "work")
    box.configure(write=[work], deny_paths=[work / "key"])

    def save_twice():
        for step in "ab":
            wait_until((work / f"ask-{step}").exists)
            for name in ("key", "open"):
                box.files({"new": "canary"}, work)
                (work / "new").rename(work / name)
            (work / f"done-{step}").touch()

    with ThreadPoolExecutor() as user:
        user.submit(save_twice)
        found = raw_probe(
            box,
            f"""
        import time
        def ask(step):
            write(f"{work}/ask-{{step}}")
            while not os.path.exists(f"{work}/done-{{step}}"):
                time.sleep(0.01)
        def handle(path):
            assert raw("openat", -100, path, os.O_PATH, mark=0x73627832) == "ok"
            return max(fd for fd in range(99) if attempt(os.fstat, fd) == "ok")
        pinned = handle(b"{work}/key")  # or its inode could be used again
        ask("a")
        links = [f"/proc/self/fd/{{handle(b'{work}/' + name)}}" for name in (b"key", b"open")]
        ask("b")
        say([[attempt(os.open, one, how) for how in (os.O_RDONLY, os.O_RDWR)] for one in links])
    """,
        )
    assert found == [["EACCES", "EACCES"], ["ok", "ok"]]


def test_a_file_that_is_shown_without_its_credentials_cannot_be_read_with_them(box):
    subprocess.run([need("git"), "init", "-q", box.host], check=True)
    url = "https://user:canary@git.test/a"
    subprocess.run([need("git"), "-C", box.host, "remote", "add", "origin", url], check=True)
    code = f"""
        def opens(name):
            return raw("openat", -100, b"{box.host}/.git/" + name, 0, mark=0x73627832)
        say([read("{box.host}/.git/config"), opens(b"config"), opens(b"HEAD")])
    """
    box.configure(write=[box.host])
    shown, *opened = raw_probe(box, code)
    assert ("git.test" in shown, "canary" in shown, opened) == (True, False, ["EACCES", "ok"])


def test_only_ioctls_that_change_no_file_go_through(box):
    box.files({"a": "text"})
    box.configure(read=[box.host])
    set_flags, get_flags, waiting_bytes = 0x40086602, 0x80086601, 0x541B
    assert box.probe(f"""
        import fcntl, termios
        fd, terminal = os.open("{box.host}/a", os.O_RDONLY), os.openpty()[1]
        flags = fcntl.ioctl(fd, {get_flags}, bytes(8))
        say([
            attempt(fcntl.ioctl, fd, {set_flags}, flags),
            attempt(fcntl.ioctl, fd, {waiting_bytes}, bytes(8)),
            attempt(termios.tcsetattr, terminal, termios.TCSANOW, termios.tcgetattr(terminal)),
        ])
    """) == ["ENOTTY", "ok", "ok"]


@pytest.mark.root
def test_a_root_daemons_tool_reads_no_setting_that_only_root_may(box):
    found = box.probe("""
        say([attempt(read, f"/proc/sys/vm/{name}") for name in ("mmap_rnd_bits", "swappiness")])
    """)
    assert found == ["EACCES", "ok"]
