"""`sandboxd mcp --keep`."""

import json
import re
import socket
from urllib.request import urlopen

import psutil
import pytest

from tests.support import wait_until
from tests.support.mcp_host import Host, report, text

pytestmark = pytest.mark.usefixtures("warm_shim")
WATCH = """python3 -c "
import ctypes, os
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b'.', 8)
print('watching'); os.read(fd, 999); print('saw', open('edited').read())" """


class Shell(Host):
    def __init__(self, daemon, *options, **more):
        super().__init__(daemon, "--keep", "--profile", "project", *options, **more)

    def sh(self, command, **more):
        self.last = self.call("run_shell", {"command": command, **more})
        return text(self.last)

    def start_job(self, command):
        said = self.sh(command, background=True)
        return int(re.match(r"\[job (\d+)", said)[1]), said

    def job(self, verb, job, **more):
        self.last = self.call(f"{verb}_job", {"job": job, **more})
        return text(self.last)


def sleepers(seconds):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]


@pytest.mark.also_root
def test_state_carries_over_until_a_reset_and_only_on_request(daemon):
    prepare = """
        mkdir -p 'a b'; cd 'a b'; echo note >/tmp/note; umask 077; unset USER
        export WORD=$'x\\n"y'; plain=1; list=(p 'q r'); greet() { echo "hi $1"; }; alias l='echo L'
        set -eux; trap 'echo bye' EXIT
    """
    show = "pwd; sh -c 'echo \"$WORD\"'; echo $plain ${list[1]} ${USER-gone}; greet you; l; umask"
    with Shell(daemon) as shell, Shell(daemon) as other, Host(daemon) as disposable:
        assert "bye" in shell.sh(prepare)
        expected = f'{daemon.project}/a b\nx\n"y\n1 q r gone\nhi you\nL\n0077\nnote\n'
        assert shell.sh(f"{show}; false; cat /tmp/note") == expected
        assert shell.sh("cd /tmp; exit 3").startswith("[exit code 3]\n")
        assert "line 2: nope: command not found" in shell.sh("pwd >/dev/stderr\nnope")
        assert "/tmp\n" in text(shell.last)
        assert "No such file" in other.sh("cat /tmp/note")
        disposable.call("run_shell", {"command": "export A=1"})
        assert text(disposable.call("run_shell", {"command": "echo $A."})) == ".\n"
        assert "read_job" not in [tool["name"] for tool in disposable.tools()]

        shell.sh("mkdir /tmp/gone; cd /tmp/gone; rmdir /tmp/gone")
        assert "nothing was run" in shell.sh("touch harm")
        assert not (daemon.project / "harm").exists()
        shell.sh("echo one >/scratch/out/a.txt")
        assert "a.txt]\none" in text(shell.last)
        assert "a.txt" not in shell.sh("true")
        shell.call("reset_shell")
        assert shell.sh("pwd; echo $WORD.; test ! -e /tmp/note") == f"{daemon.project}\n.\n"


def test_a_limit_or_a_cancellation_stops_one_command_and_the_connection_ends_all(daemon):
    with Shell(daemon) as shell:
        shell.start_job("echo up; sleep 7001")
        shell.sh("KEPT=yes; nohup sleep 7002 >/dev/null 2>&1 &")
        said = shell.sh("echo begun; setsid sleep 7003 & sleep 7003", timeout=1)
        assert (report(shell.last)["outcome"], "stopped after 1s" in said) == ("timeout", True)
        arguments = {"command": "sleep 7004"}
        call = shell.start("tools/call", {"name": "run_shell", "arguments": arguments})
        wait_until(lambda: sleepers("7004"))
        shell.cancel(call)
        wait_until(lambda: not sleepers("7003") + sleepers("7004"))
        assert shell.sh("echo $KEPT") == "yes\n"
        assert len(sleepers("7001") + sleepers("7002")) == 2
        assert "refused network one.test" in shell.sh("curl -s one.test")
        assert "one.test" not in shell.sh("false")
        call_id = report(shell.last)["call_id"]
    wait_until(lambda: not sleepers("7001") + sleepers("7002"))
    recorded = json.loads(daemon.cli("audit", "show", call_id, "--json").stdout)
    assert (recorded["arguments"], recorded["exit_code"]) == ({"command": "false"}, 1)


@pytest.mark.also_root
@pytest.mark.slow
def test_jobs_are_read_written_to_and_stopped_and_see_the_hosts_edits(daemon):
    with Shell(daemon) as shell:
        job, said = shell.start_job(WATCH)
        assert "watching" in said or "watching" in shell.job("read", job, until="watching")
        (daemon.project / "edited").write_text("the edit")
        assert shell.job("read", job, wait=60).startswith(
            f"[job {job} has ended, exit code 0]\nsaw the edit\n"
        )
        job, _ = shell.start_job("python3 -q")
        assert "42" in shell.job("write", job, input="print(6 * 7)\n", until="42")
        counter, _ = shell.start_job("echo up; wc -c")
        assert "\n20000\n" in shell.job("write", counter, input="x" * 20000, eof=True, wait=60)
        stubborn, _ = shell.start_job("trap '' TERM; setsid sleep 7005 & echo up; sleep 7005")
        assert re.findall(r"job (\d+) is running", shell.job("read", 0)) == [
            f"{job}",
            f"{stubborn}",
        ]
        assert "was stopped" in shell.job("stop", stubborn)
        assert (shell.last["isError"], sleepers("7005")) == (False, [])
        assert "no job" in shell.job("read", stubborn)

        said = shell.sh("(until test -e go; do sleep 0.05; done; echo late; sleep 7006) &")
        left = int(re.search(r"left running is job (\d+)", said)[1])
        (daemon.project / "go").touch()
        assert "late" in shell.job("read", left, until="late")
        shell.job("stop", left)
        assert not sleepers("7006")


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_server_is_published_by_a_grant_and_otherwise_told_how(daemon, is_granted):
    (daemon.project / "page").write_text("served")
    with Shell(daemon, *["--publish", "8431"] * is_granted) as shell:
        job, said = shell.start_job("python3 -m http.server 8431")
        said += "" if "Serving" in said else shell.job("read", job, until="Serving")
        assert shell.sh("curl -sS localhost:8431/page") == "served\n"
        if is_granted:
            assert "reaches it at localhost:8431" in said
            assert urlopen("http://127.0.0.1:8431/page").read() == b"served"
        else:
            assert 'set publish = ["8431"] in the profile' in said
            assert socket.socket().connect_ex(("127.0.0.1", 8431))
    wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", 8431)))


def test_the_shell_follows_the_config_and_hides_a_new_secret(daemon):
    (notes := daemon.home / "notes").write_text("milk\n")
    with Shell(daemon) as shell:
        shell.sh("export A=kept; cd /tmp; echo note >note; echo B=1 >$OLDPWD/.env.local")
        job, _ = shell.start_job("echo up; sleep 7007")
        assert "set read = " in shell.sh(f"cat {notes}")
        daemon.configure(f'profiles.project = {{ read = ["{notes}"], env.LANG = "C" }}')
        said = shell.sh(f"cat {notes} note; echo $A $LANG")
        assert f"with job {job}; its directory, variables and /tmp carry over\n" in said
        assert said.endswith("milk\nnote\nkept C\n")

        (daemon.project / ".env").write_text("TOKEN=hunter2\n")
        said = shell.sh(f"cat {daemon.project}/.env")
        assert ("new file to hide" in said, "hunter2" in said) == (True, False)

        shell.start_job("echo up; sleep 7008")
        daemon.configure("")
        daemon.run(["true"])
        wait_until(lambda: not sleepers("7007") + sleepers("7008"))
        assert re.search("nothing was run: .* allows it less", shell.sh(f"cat {notes}"))
        assert "refused file" in shell.sh(f"cat {notes}")


@pytest.mark.slow
def test_a_shell_that_runs_out_of_memory_says_so_and_the_next_call_works(daemon):
    daemon.configure('profiles.project.limits.memory = "64MiB"')
    with Shell(daemon) as shell:
        said = shell.sh("python3 -c 'import time; a = b\"x\" * (300 << 20); time.sleep(60)'")
        assert (report(shell.last)["outcome"], "limits.memory" in said) == ("out_of_memory", True)
        assert shell.sh("echo fine") == "fine\n"


def test_the_rules_for_run_shell_cover_typing_into_a_job(daemon):
    daemon.configure('clients.default = { allow = ["run_shell"], ask = ["run_shell"] }')
    answers = iter([{"action": "accept"}, {"action": "decline"}])
    with Shell(daemon, on_elicit=lambda _: next(answers)) as shell:
        assert len(shell.tools()) == 6
        job, _ = shell.start_job('echo up; while read -r line; do eval "$line"; done')
        assert "did not approve" in shell.job("write", job, input="touch made\n")
        assert "was stopped" in shell.job("stop", job)
    assert not (daemon.project / "made").exists()


@pytest.mark.slow
def test_after_a_restart_of_the_daemon_no_command_runs_in_the_wrong_directory(own_daemon):
    def indirectly(command):
        call = {"name": "run_shell", "arguments": {"command": command}}
        return text(on_demand.call("call_write_tool", call))

    with Shell(own_daemon.start()) as shell, Shell(own_daemon, "--on-demand") as on_demand:
        shell.sh("cd /tmp")
        indirectly("cd /tmp")
        own_daemon.stop()
        assert "nothing was run" in shell.sh("touch harm")
        assert "nothing was run" in indirectly("touch harm")
        assert shell.sh("pwd; ls") == f"{own_daemon.project}\n"


@pytest.mark.slow
def test_what_a_job_does_between_calls_is_recorded_held_and_told(daemon):
    script = "echo up; until test -e go; do sleep 0.05; done; mkdir .vscode; echo >.vscode/a.json"
    with Shell(daemon) as shell:
        job, _ = shell.start_job(f"{script}; curl -s between.test; touch done")
        (daemon.project / "go").touch()
        wait_until((daemon.project / "done").exists)
        said = shell.job("read", job, wait=60)
        assert ("refused network between.test" in said, "held for review" in said) == (True, True)
        assert not (daemon.project / ".vscode/a.json").exists()
    wait_until(lambda: "between.test" in daemon.cli("audit", "--tool", "(*", "--json").stdout)
