"""Tests that hold however the daemon was started. A module inherits those that apply to it."""

import os
from pathlib import Path

from guest import MIB, SANDBOXD, configure, sh

from sandboxd.base.paths import Dirs

HOG = "import time; held = b'x' * ({} << 20); time.sleep(2)"
CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"


class Limits:
    def test_memory_is_limited_and_measured(self, client):
        fits = client.run(["python3", "-c", HOG.format(30)], profile="small").check()
        assert 30 * MIB < fits.report.usage.peak_memory_bytes < 64 * MIB
        hog = client.run(["python3", "-c", HOG.format(300) + "; time.sleep(60)"], profile="small")
        assert hog.report.outcome == "out_of_memory"

    def test_processes_are_limited_and_counted(self, client):
        script = "for i in $(seq {}); do sleep 3 & done; wait"
        fits = client.run(["sh", "-c", script.format(4)], profile="small").check()
        assert 5 <= fits.report.usage.peak_processes <= 6
        crowd = client.run(["sh", "-c", script.format(50)], profile="small")
        assert crowd.report.outcome != "ok"
        assert crowd.report.usage.peak_processes <= 8

    def test_cpu_time_is_limited_for_all_processes_together(self, client):
        script = "for i in 1 2 3; do (while :; do :; done) & done; wait"
        report = client.run(["sh", "-c", script], profile="brief").report
        assert report.outcome == "cpu_limit"
        assert 1900 < report.usage.cpu_ms < 5000


class Work:
    """On any back end."""

    def test_a_tool_returns_its_output_and_files(self, client):
        code = "open('/scratch/out/a.txt', 'w').write('kept'); print(6 * 7)"
        result = client.call("run_python", {"code": code}).check()
        assert "42" in result.text
        assert "kept" in str(result.content)

    def test_only_granted_files_are_reached(self, client, project):
        (note := project / "note").write_text("hello")
        assert client.run(["cat", note]).exit_code == 1
        assert client.run(["cat", note], read=[project]).check().stdout == b"hello"
        assert client.run(["touch", project / "new"], read=[project]).exit_code == 1
        client.run(["mv", note, project / "moved"], write=[project]).check()
        assert [path.name for path in project.iterdir()] == ["moved"]

    def test_a_grant_on_tmpfs_works(self, client):
        (directory := Path(f"/run/lock/{os.getpid()}-{id(self)}")).mkdir()
        (directory / "note").write_text("hello")
        assert client.run(["cat", directory / "note"], read=[directory]).check().stdout == b"hello"

    def test_the_daemons_socket_is_out_of_reach_under_a_grant(self, client):
        dirs = Dirs.find()
        connect = ["python3", "-c", CONNECT, dirs.socket]
        sh(*connect)
        home = Path.home()
        around = home if dirs.runtime.is_relative_to(home) else dirs.runtime.parent
        result = client.run(connect, read=[around])
        assert result.exit_code == 1, result

    def test_git_commits_in_the_project(self, client, project):
        sh("git", "config", "--global", "user.name", "Dev")
        sh("git", "config", "--global", "user.email", "dev@example.org")
        sh("git", "init", project)
        script = "mkdir a b; echo 1 >a/file; git add .; git mv a/file b; git commit -m first"
        client.run(["sh", "-ec", script], profile="project").check()
        assert sh("git", "-C", project, "log", "--format=%an: %s").stdout == "Dev: first\n"

    def test_only_listed_hosts_are_reached(self, client, mock_port):
        configure(f"""
            [profiles.web]
            network = ["allowed.test:{mock_port}"]
            resolve = {{ "allowed.test" = "127.0.0.1", "other.test" = "127.0.0.1" }}
        """)
        allowed = client.run(["curl", "-sS", f"allowed.test:{mock_port}"], profile="web").check()
        assert allowed.stdout == b"hello"
        assert allowed.report.usage.net_received_bytes > 0
        refused = client.run(["curl", "-sS", f"other.test:{mock_port}"], profile="web")
        assert refused.exit_code
        assert {denial.target for denial in refused.report.denials} == {"other.test"}

    def test_a_refused_syscall_is_named(self, client):
        result = client.run(["unshare", "--user", "true"])
        assert result.exit_code == 1
        assert [denial.target for denial in result.report.denials] == ["unshare"]


class WorkInNamespaces(Work):
    def test_an_overlay_holds_writes_back_until_they_are_applied(self, client, project):
        configure("""
            [profiles.draft]
            overlay = ["{project}"]
            workdir = "{project}"
            deny_paths = ["{project}/.env"]
        """)
        sh("sh", "-c", "mkdir old; echo 1 | tee old/file edited gone .env", cwd=project)
        script = "grep 1 .env && exit 1; echo 2 >>edited; rm gone; mv old new"
        call_id = client.run(["sh", "-ec", script], profile="draft").check().report.call_id
        assert sorted(os.listdir(project)) == [".env", "edited", "gone", "old"]
        sh(SANDBOXD, "changes", "apply", call_id)
        assert sorted(os.listdir(project)) == [".env", "edited", "new"]
        assert (project / "edited").read_text() + (project / "new/file").read_text() == "1\n2\n1\n"

    def test_explain_names_a_refused_file(self, client, project):
        (note := project / "note").write_text("hello")
        denials = client.run(["cat", note], explain=True).report.denials
        assert str(note) in [denial.target for denial in denials]

    def test_a_preloaded_call_has_limits_of_its_own(self, client):
        configure('[tools.run_python]\npreload = ["decimal"]\nprofile = "small"')
        first = client.call("run_python", {"code": "import sys; print('decimal' in sys.modules)"})
        assert (first.text, "preload" in first.report.enforced.layers) == ("True\n", True)
        hog = client.call("run_python", {"code": HOG.format(300) + "; time.sleep(60)"})
        assert hog.report.outcome == "out_of_memory"
        assert "preload" in client.call("run_python", {"code": ""}).check().report.enforced.layers
