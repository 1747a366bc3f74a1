"""What is particular to a call in a container. tests/sandbox/ holds what both back ends share."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandboxd.base.errors import RequestError
from sandboxd.launcher import landlock
from tests.support import wait_until
from tests.support.mocks import HttpMock, write_authority

pytestmark = pytest.mark.also_root


@pytest.fixture(params=["engine", "podman"])
def either(request):
    return request.getfixturevalue(request.param)


def test_a_call_is_confined_and_measured_in_an_image_without_python(configure, either):
    daemon = configure(engine=either, image=either.bare_image)
    result = daemon.sh("""
        id -u; grep -E '^(Cap(Eff|Bnd)|NoNewPrivs|Seccomp:)' /proc/self/status
        for place in / /etc /run /var/tmp /scratch /tmp; do touch $place/x && echo $place; done
        sleep 60 & sleep 60 &
        head -c 20000000 /dev/zero >/tmp/big
        chroot / true; nc 93.184.216.1 25; nslookup example.com >&2
        exit 3
    """)
    assert result.stdout.decode().split() == [
        *(str(os.geteuid() or 65534), "CapEff:", "0" * 16, "CapBnd:", "0" * 16),
        *("NoNewPrivs:", "1", "Seccomp:", "2", "/scratch", "/tmp"),
    ], result
    report = result.report
    assert (report.outcome, report.exit_code, report.enforced.backend) == ("failed", 3, "container")
    assert {"seccomp", "landlock"} < set(report.enforced.layers)
    assert {d.target for d in report.denials} >= {"chroot", "93.184.216.1:25", "example.com"}
    assert 19e6 < report.usage.peak_memory_bytes < 30e6
    assert 20e6 <= report.usage.scratch_bytes < 21e6
    assert 4 <= report.usage.peak_processes <= 5
    assert report.usage.cpu_ms > 0


def test_the_smallest_limits_and_the_smallest_tool_are_exact(configure, either):
    daemon = configure('limits = { processes = 1, memory = "2MiB" }', engine=either)
    usage = daemon.run(["true"]).report.usage
    assert usage.peak_processes == 1
    assert 0 < usage.peak_memory_bytes < 3 << 20
    assert [d.target for d in daemon.sh("/bin/true; /bin/true").report.denials] == ["processes"]


def test_the_memory_limit_is_named(configure, either):
    daemon = configure('limits = { memory = "32MiB" }', engine=either)
    assert daemon.run(["python3", "-c", "b'x' * 8_000_000"]).report.outcome == "ok"
    assert daemon.run(["python3", "-c", "b'x' * 80_000_000"]).report.outcome == "out_of_memory"


def test_grants_masks_and_guards_hold(configure, either, tmp_path):
    (tree := tmp_path / "a b:c=é").mkdir(0o700)
    (tree / ".git/hooks").mkdir(parents=True)
    (tree / ".git/objects").mkdir()
    for name in (".env", ".git/HEAD", ".git/hooks/own", "note"):
        (tree / name).write_text(name)
    (tmp_path / "link").symlink_to(tree)
    profile = f'write = ["{tmp_path}/link"]\ndeny_paths = ["{tree}/.env"]'
    result = configure(profile, engine=either).sh(f"""
        for tree in '{tree}' {tmp_path}/link; do
            cd "$tree"; cat note .env; touch .git/hooks/x; mv .git moved; echo >>new
        done
    """)
    assert result.stdout == b"notenote", result
    assert sorted(os.listdir(tree)) == [".env", ".git", "new", "note"]
    assert os.listdir(tree / ".git/hooks") == ["own"]
    assert ((tree / "new").stat().st_uid, (tree / "new").read_text()) == (os.geteuid(), "\n\n")


def test_a_socket_is_not_named_by_having_a_mount_of_its_own(configure):
    with tempfile.TemporaryDirectory() as tree, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{tree}/.envrc")  # a guard mounts it
        server.listen()
        dial = ["python3", "-c", f"import socket; socket.socket(1).connect({path!r})"]
        refused = b"PermissionError" in configure(f'write = ["{tree}"]').run(dial).stderr
        assert refused == (landlock.kernel_abi() >= 9)
        assert configure(f'read = ["{path}"]').run(dial).report.outcome == "ok"


def test_the_engine_shows_a_container_that_a_policy_would_accept(configure, engine):
    daemon = configure(parked=1)
    daemon.run(["true"])
    wait_until(lambda: json.loads(daemon.cli("status", "--json").stdout)["parked_sandboxes"])
    (parked,) = wait_until(lambda: len(found := engine.containers_of(daemon)) == 1 and found)
    details = engine.api.inspect_container(parked)
    host = details["HostConfig"]
    assert details["Config"]["User"].partition(":")[0] == str(os.geteuid() or 65534)
    assert (host["CapDrop"], host["CapAdd"], host["NetworkMode"]) == (["ALL"], None, "none")
    assert host["ReadonlyRootfs"]
    assert not host["Privileged"]


def test_the_allow_list_and_secrets_go_through_the_gateway(configure, either, tmp_path):
    (tmp_path / "token").write_text("real-secret-value")
    (tmp_path / "token").chmod(0o600)
    with HttpMock(tls=["api.test"]) as web:
        profile = f"""{web.allow("api.test")}
            authorities = ["{write_authority(tmp_path)}"]
            secrets.TOKEN = {{ file = "{tmp_path}/token", hosts = ["api.test:{web.port}"] }}"""
        result = configure(profile, engine=either).sh(f"""
            curl -sS -H "Authorization: Bearer $TOKEN" {web.url("api.test")}
            curl -sS {web.url("other.test")}; curl -sS {web.url()}; echo $TOKEN >&2
        """)
    assert result.stdout == b"hello\n", result
    assert [one.headers["Authorization"] for one in web.requests] == ["Bearer real-secret-value"]
    assert b"real-secret-value" not in result.stderr
    assert "other.test" in [denial.target for denial in result.report.denials]


def test_the_entry_point_runs_as_the_image_describes(configure, engine, tag):
    engine.build(
        tag,
        f"""FROM {engine.bare_image}
        ENV GREETING=image KEPT=kept HOME=/root
        WORKDIR /app
        VOLUME /data
        USER root
        HEALTHCHECK --interval=1ms CMD true
        ENTRYPOINT ["sh", "-c", "echo $GREETING $KEPT $HOME $PWD $0 $(stat -fc %T /data)"]
        CMD ["default"]""",
    )
    daemon = configure('env = { GREETING = "profile" }', image=tag)
    assert daemon.run([""]).stdout == b"profile kept /scratch /app default tmpfs\n"
    assert daemon.run(["", "given"]).stdout == b"profile kept /scratch /app given tmpfs\n"
    assert daemon.run(["pwd"]).stdout == b"/scratch\n"


def test_the_working_directory_may_be_the_images_own(configure):
    assert configure('workdir = "/usr/lib"').run(["pwd"]).stdout == b"/usr/lib\n"
    with pytest.raises(RequestError, match="/missing is neither in the image nor granted"):
        configure('workdir = "/missing"').run(["pwd"])


def test_an_image_cannot_turn_scratch_space_into_a_grant(configure, engine, tag, tmp_path):
    engine.build(tag, f"FROM {engine.bare_image}\nRUN ln -s {tmp_path} /scratch")
    report = configure(f'write = ["{tmp_path}"]', image=tag).run(["true"]).report
    assert "cannot enforce limits.scratch on /scratch" in report.reason
    assert not os.listdir(tmp_path)


@pytest.mark.root
def test_a_grant_beneath_a_home_that_the_image_closes_is_reached(configure):
    with tempfile.TemporaryDirectory(dir="/root") as notes:
        Path(notes, "note").write_text("read")
        assert configure(f'read = ["{notes}"]').run(["cat", f"{notes}/note"]).stdout == b"read"


@pytest.mark.parametrize(
    ("profile", "named"),
    [
        ('overlay = ["{project}"]', "`overlay`"),
        ('read = ["/"]', "/sys"),
        ('syscalls.allow = ["clone3"]', "clone3"),
    ],
)
def test_what_no_engine_can_enforce_is_refused_by_name(configure, profile, named):
    with pytest.raises(RequestError, match=f"a container cannot.*{named}"):
        configure(profile).run(["true"])


def test_a_comma_in_a_path_never_becomes_a_mount_option(configure, podman, tmp_path):
    (tree := tmp_path / "a,ro=false").mkdir()
    assert configure(f'read = ["{tree}"]').run(["ls", tree]).report.outcome == "ok"
    with pytest.raises(RequestError, match="Podman cannot mount"):
        configure(f'read = ["{tree}"]', engine=podman).run(["true"])


def test_a_guarded_link_is_refused_since_it_cannot_be_pinned(configure):
    daemon = configure('write = ["{project}"]\ndeny_paths = ["{project}/private"]')
    (link := daemon.project / "private").symlink_to("elsewhere")
    try:
        with pytest.raises(RequestError, match=f"cannot guard the link {link}"):
            daemon.run(["true"])
    finally:
        link.unlink()
    assert daemon.run(["true"]).report.outcome == "ok"


def test_a_tool_can_slow_its_own_processes_but_not_pid_1(configure):
    script = """if True:
        import os, resource
        def attempts(pid, pgid):
            for attempt in (
                lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, 64)),
                lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
                lambda: os.setpriority(os.PRIO_PGRP, pgid, 19),
                lambda: os.sched_setaffinity(pid, os.sched_getaffinity(0)),
                lambda: os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0)),
            ):
                try:
                    yield attempt() or "done"
                except PermissionError:
                    pass
        threads = [int(name) for name in os.listdir("/proc/1/task")]
        print([len([*attempts(*ids)]) for ids in ((1, 1), (max(threads), 1), (os.getpid(), 0))])
        os.setpriority(os.PRIO_USER, 0, 19)
    """
    result = configure().run(["python3", "-c", script])
    assert result.stdout == b"[0, 0, 5]\n"
    assert b"PermissionError" in result.stderr


def test_no_signal_makes_pid_1_report_a_failed_set_up(daemon, engine):
    """From ABI 6, Landlock stops the signals first."""
    profile = engine.profile(image=engine.bare_image)
    daemon.configure(f"{engine.config}parked = 0\nmax_landlock_abi = 2\n{profile}")
    result = daemon.sh("sleep 0.1; for n in $(seq 64); do kill -$n 1 || exit; done; sleep 0.1")
    assert result.report.outcome == "ok", result


def test_allowing_unshare_still_gives_no_user_namespace(configure, either):
    """ENOSYS would be the answer that a tracer can overrule."""
    script = """if True:
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        print(libc.unshare(0x400), libc.unshare(0x10000000), errno.errorcode[ctypes.get_errno()])
    """
    daemon = configure('syscalls.allow = ["clone", "unshare", "ptrace"]', engine=either)
    assert daemon.run(["python3", "-c", script]).stdout == b"0 -1 EPERM\n"


@pytest.mark.unprivileged
def test_a_write_grant_is_refused_where_the_tools_memory_cannot_be_read(own_daemon, engine):
    """A daemon in a user namespace may not read it, as one under Yama may not."""
    script = "sandboxd run --write . touch a; sandboxd run --read . echo ran; sandboxd stop >&2"
    own_daemon.configure(f"{engine.config}parked = 0\n{engine.profile()}")
    command = ["unshare", "--map-current-user", "sh", "-c", script]
    options = {"env": own_daemon.env, "cwd": own_daemon.project, "capture_output": True}
    done = subprocess.run(command, input=b"", **options)
    assert (done.stdout, os.listdir(own_daemon.project)) == (b"ran\n", [])
    assert b"read the tool's memory" in done.stderr
