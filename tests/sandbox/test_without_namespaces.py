"""The landlock back end shares the machine's processes, network and files, and must hide them."""

import os
import signal
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandboxd.sandbox.syscalls.seccomp import numbers
from tests.daemon.load import alive
from tests.sandbox.conftest import Box
from tests.support import need, wait_until
from tests.support.daemon import BIN
from tests.support.mocks import HttpMock

pytestmark = pytest.mark.also_root


@pytest.fixture(params=["newest", "ABI 2"])
def box(request, daemon, host):
    made = Box(daemon, host, backend="landlock")
    configure, settings = made.configure, "max_landlock_abi = 2" * (request.param == "ABI 2")
    made.configure = lambda profile="", **keys: configure(profile, settings, **keys)
    made.configure()
    return made


@pytest.fixture
def bystander():
    with subprocess.Popen(
        ["sleep", "600"], env={"SECRET": "canary"}, start_new_session=True
    ) as one:
        yield one
        one.kill()


def raw_probe(box, code):
    """With the mark that `raw` adds, a syscall goes past the tracer, to the machine's paths."""
    names = [
        "openat",
        "fchmodat",
        "fchownat",
        "utimensat",
        "truncate",
        "setxattr",
        "linkat",
        "renameat2",
        "unlinkat",
    ]
    known = {name: number for number, name in numbers(names).items()}
    return box.probe(f"""
        def raw(name, *arguments, mark=0x73627831):
            return call({known}[name], *arguments, *[0] * (5 - len(arguments)), mark)
{code}
    """)


def test_the_users_other_processes_are_out_of_reach(box, bystander):
    of_other, of_own = box.probe(f"""
        import fcntl, resource, signal, subprocess
        def reach(pid):
            return [
                attempt(os.kill, pid, signal.SIGCONT),
                attempt(os.killpg, pid, signal.SIGCONT),
                attempt(lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGCONT)),
                attempt(os.setpriority, os.PRIO_PROCESS, pid, 19),
                attempt(os.sched_setaffinity, pid, os.sched_getaffinity(0)),
                attempt(resource.prlimit, pid, resource.RLIMIT_NOFILE, (64, 64)),
                attempt(fcntl.fcntl, os.pipe()[0], fcntl.F_SETOWN, pid),
                *(attempt(read, f"/proc/{{pid}}/{{name}}") for name in ("cmdline", "environ")),
                attempt(os.readlink, f"/proc/{{pid}}/cwd"),
            ]
        own = subprocess.Popen(["sleep", "9"], start_new_session=True)
        found = reach({bystander.pid}) + reach(os.getppid())[:8], reach(own.pid)
        own.kill()
        say([[*found[0], attempt(os.setpriority, os.PRIO_USER, 0, 19)], [*found[1], own.wait()]])
    """)
    assert "ok" not in of_other
    assert of_own == ["ok"] * 10 + [-signal.SIGKILL]
    assert bystander.poll() is None


def test_a_signal_to_everyone_reaches_only_its_own(box):
    """With a signal that does nothing, in case it should reach others."""
    assert (
        box.probe("""
        import signal, time
        signal.signal(signal.SIGWINCH, lambda *_: os._exit(3))
        if (child := os.fork()) == 0:
            time.sleep(20)
        time.sleep(0.1)
        os.kill(-1, signal.SIGWINCH)
        say(os.waitpid(child, 0)[1] >> 8)
    """)
        == 3
    )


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


@pytest.mark.parametrize("name", ["statx", "faccessat2", "readlinkat", "mkdirat"])
def test_a_denied_syscall_is_refused_though_its_path_needs_no_translation(box, name):
    (number,) = numbers([name])
    code = f'say(call({number}, -100, b"/usr", 0, 0, ctypes.create_string_buffer(256)))'
    assert box.probe(code) != "EPERM"
    box.configure(f'syscalls.deny = ["{name}"]')
    assert box.probe(code) == "EPERM"


def test_only_the_allow_list_and_its_own_servers_can_be_reached(box):
    with HttpMock() as allowed, HttpMock() as service, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        box.configure(allowed.allow("api.test"))
        fetched, own, *refused = box.probe(f"""
            import urllib.request
            def fast_open():
                socket.socket().sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", {service.port}))
            def after_closing_its_own():
                socket.create_server(("127.0.0.1", {service.port})).close()
                socket.create_connection(("127.0.0.1", {service.port}))
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"x" * 20, {udp.getsockname()})
            server = socket.create_server(("", 0))
            socket.create_connection(("localhost", server.getsockname()[1])).send(b"own")
            say([
                urllib.request.urlopen("http://api.test:{allowed.port}/").read().decode(),
                server.accept()[0].recv(3).decode(),
                attempt(socket.create_connection, ("127.0.0.1", {service.port})),
                attempt(socket.create_connection, (server.getsockname()[0], {service.port})),
                attempt(socket.create_connection, ("::ffff:127.0.0.1", {service.port})),
                attempt(fast_open),
                attempt(after_closing_its_own),
            ])
        """)
        assert (fetched, own, service.connections) == ("hello\n", "own", 0)
        assert "ok" not in refused
        with pytest.raises(BlockingIOError):
            udp.recv(100)
    assert any(str(service.port) in denial.target for denial in box.last.report.denials)


def test_a_port_that_nothing_can_reach_is_named(box):
    failed = box.python("server = socket.create_server(('', 3000)); sys.exit(1)")
    assert 'publish = ["3000"]' in " ".join(failed.report.notes())


def test_a_failure_in_the_private_home_is_not_blamed_on_the_sandbox(daemon):
    daemon.configure('profiles.project.backend = "landlock"')
    (daemon.home / "notes").mkdir()
    (daemon.home / "notes/a").touch()
    script = 'echo own >~/notes.txt; echo "cat: $HOME/notes.txt: Permission denied" >&2; exit 1'
    (daemon.home / "notes.txt").touch()
    assert not daemon.sh(script, profile="project").report.denials
    assert daemon.sh("cat ~/notes/a", profile="project").report.denials


def test_only_its_own_unix_sockets_and_those_named_can_be_reached(box):
    box.configure(read=[box.host])
    abstract = f"\0{box.host}"
    with socket.socket(socket.AF_UNIX) as by_path, socket.socket(socket.AF_UNIX) as by_name:
        for server, address in ((by_path, f"{box.host}/socket"), (by_name, abstract)):
            server.bind(address)
            server.listen()
        code = f"""
            import multiprocessing
            connect = lambda address: attempt(socket.socket(socket.AF_UNIX).connect, address)
            servers = [socket.socket(socket.AF_UNIX) for _ in range(2)]
            for server, address in zip(servers, ("/tmp/own", "\\0own")):
                server.bind(address), server.listen()
            with multiprocessing.Manager() as manager:
                shared = manager.list([1])[0]
            theirs = "{box.host}/socket", {abstract!r}, "{box.daemon.dirs.socket}"
            datagrams = attempt(socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM)
            own = [connect("/tmp/own"), connect("\\0own"), shared]
            say([[*map(connect, theirs), datagrams], own])
        """
        theirs, own = box.probe(code)
        assert ("ok" in theirs, own) == (False, ["ok", "ok", 1])
        box.configure(read=[box.host / "socket"])
        assert box.probe(code)[0][0] == "ok"


def test_the_machines_shared_memory_and_terminals_are_out_of_reach(box):
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb"):
        found = box.probe(f"""
            own = os.ttyname(os.openpty()[1])
            terminals = [attempt(os.open, path, os.O_RDWR) for path in ("{os.ttyname(slave)}", own)]
            say([libc.shmget(0, 4096, 0o600), libc.msgget(0, 0o600), *terminals])
        """)
    assert found == [-1, -1, "EACCES", "ok"]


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


@pytest.mark.parametrize("victim", ["daemon", "tracer", "supervisor"])
def test_no_process_or_file_outlives_what_is_killed(own_daemon, host, victim):
    Box(own_daemon, host, backend="landlock").configure(daemon="parked = 0")
    mark = f"600.{os.getpid()}"
    script = f"echo >/tmp/left; (setsid sleep {mark} &); sleep {mark}"
    with subprocess.Popen([BIN / "sandboxd", "run", "--", "sh", "-c", script], env=own_daemon.env):

        def sleepers():
            found = psutil.process_iter(["cmdline"])
            return alive([one for one in found if one.info["cmdline"] == ["sleep", mark]])

        wait_until(lambda: len(sleepers()) == 2)
        tracer = next(one for one in sleepers()[0].parents() if "--trace" in one.cmdline())
        chosen = {"daemon": own_daemon.pid, "tracer": tracer.pid, "supervisor": tracer.ppid()}
        os.kill(chosen[victim], signal.SIGKILL)
        wait_until(lambda: not sleepers())
    wait_until(lambda: not list(own_daemon.dirs.state.glob("scratch/*")))


def test_scratch_space_and_processes_are_limited(box):
    box.configure('limits = { scratch = "1MiB", processes = 8, time = "30s" }')
    full = box.sh("head -c 2M /dev/zero >/tmp/a; sleep 30").report
    assert (full.outcome, "limits.scratch" in full.reason) == ("failed", True)
    assert (
        box.probe("""
        import subprocess
        say([attempt(subprocess.Popen, ["sleep", "9"]) for _ in range(9)].count("ok"))
    """)
        == 7
    )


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


def test_a_socket_gives_no_handle_on_the_process_at_its_other_end(box):
    """The supervisor makes every socket, and a pidfd takes a signal past the tracer."""
    assert box.probe("""
        end = socket.socket(type=socket.SOCK_DGRAM)
        peer_pidfd, pass_pidfd = 77, 76
        say([
            attempt(end.getsockopt, socket.SOL_SOCKET, peer_pidfd),
            attempt(end.setsockopt, socket.SOL_SOCKET, pass_pidfd, 1),
            attempt(end.getsockopt, socket.SOL_SOCKET, socket.SO_TYPE),
        ])
    """) == ["ENOPROTOOPT", "ENOPROTOOPT", "ok"]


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


def test_no_multicast_group_is_joined(box):
    """The kernel would announce the group, which the tool chose, to the machine's network."""
    assert box.probe("""
        import struct
        group = struct.pack("I4xH2x4s120x", 1, socket.AF_INET, socket.inet_aton("239.1.2.3"))
        own, join_group = socket.socket(), 42
        say([
            attempt(own.setsockopt, socket.IPPROTO_IP, join_group, group),
            attempt(own.setsockopt, socket.IPPROTO_IP, socket.IP_TTL, 9),
        ])
    """) == ["ENODEV", "ok"]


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


def test_processes_that_nobody_waits_for_count(box):
    box.configure("limits = { processes = 8 }")
    assert box.probe("""
        def leave_one():
            os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)
        made = [attempt(leave_one) for _ in range(20)].count("ok")
        os.wait()
        say([made, attempt(leave_one)])
    """) == [7, "ok"]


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


@pytest.mark.root
def test_a_root_daemon_connects_a_socket_as_the_tool(process):
    """In namespaces, where Landlock is too old to guard sockets."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{process.host}/socket")
        server.listen()
        shown = process.files({"shown/a": ""}) / "shown"
        process.configure(daemon="max_landlock_abi = 2", read=[shown, path])
        assert (
            process.probe(f"say(attempt(socket.socket(socket.AF_UNIX).connect, '{path}'))") == "ok"
        )
        with server.accept()[0] as accepted:
            peer = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    assert 0 not in struct.unpack("3I", peer)[1:]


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


def test_sockets_behave_as_programs_expect(box):
    script = """
        import errno, os, socket
        print(socket.gethostbyname(socket.gethostname()).startswith("127."))
        for family, address in (socket.AF_INET, ("", 0)), (socket.AF_UNIX, "\\0name"):
            with socket.socket(family) as first, socket.socket(family) as second:
                first.bind(address)
                address = first.getsockname() if address[1] == 0 else address
                try:
                    second.bind(address)
                except OSError as error:
                    print(errno.errorcode[error.errno])
                first.close()
                second.bind(address)
                second.listen()
                with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as client:
                    print(errno.errorcode.get(client.connect_ex(address)))
        try:
            os.pidfd_open(-1)
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    said = box.python(script).check().stdout
    assert said == b"True\nEADDRINUSE\nEINPROGRESS\nEADDRINUSE\nNone\nEINVAL\n"
