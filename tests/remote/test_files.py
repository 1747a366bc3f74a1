"""Only what the user named is sent, and what comes back runs nothing unasked."""

import os
from pathlib import Path
from unittest import mock

import pytest

import sandboxd
from sandboxd import InputFile, sandboxed
from sandboxd.base.errors import HostError
from sandboxd.cli._outputs import write_outputs
from sandboxd.rpc.v1.sandboxd_pb2 import File

LIST = ["sh", "-c", "find . -type f | sort"]


def content(source: InputFile) -> str:
    return source.read_text()


def make(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def tree(directory):
    return {str(one.relative_to(directory)) for one in directory.rglob("*") if one.is_file()}


@pytest.mark.parametrize("flag", ["--input", "--output"])
def test_an_empty_name_as_from_an_unset_variable_is_refused(site, tmp_path, flag):
    make(tmp_path, {"private": "x"})
    done = site.cli("run", flag, "", *LIST, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (125, "")
    assert f"{flag}: the name is empty" in done.stderr


def test_an_input_is_the_file_that_other_programs_would_open(site, tmp_path):
    make(tmp_path, {"a": "other", "far/a": "named", "far/deep/b": ""})
    (tmp_path / "link").symlink_to("far/deep")
    assert site.cli("run", "--input", "link/../a", "cat", "a", cwd=tmp_path).stdout == "named"
    (tmp_path / "far" / os.fsdecode(b"caf\xe9")).touch()
    assert "far/caf" in site.cli("run", "--input", "far", "true", cwd=tmp_path).stderr


def test_a_directorys_secrets_are_sent_only_if_named(site, tmp_path):
    secrets = {".env": "A=canary", ".aws/config": "canary", "app.token": site.token}
    url = "https://me:canary@example.test/r"
    make(tmp_path, secrets | {"a.pem": "public", ".git/config": f'[remote "o"]\nurl = {url}\n'})
    env = {"SANDBOXD_TOKEN": "", "SANDBOXD_TOKEN_FILE": "app.token", "HOME": str(tmp_path)}
    script = ["sh", "-c", "find . -type f | sort; grep -rl canary ."]
    done = site.cli("run", "--input", ".", *script, cwd=tmp_path, env=env)
    assert done.stdout.split() == ["./.git/config", "./a.pem"]
    assert all(name in done.stderr for name in (".env", ".aws", "app.token", ".git/config"))
    named = [word for name in (".", ".env", ".aws", ".git/config") for word in ("--input", name)]
    done = site.cli("run", *named, "grep", "-rl", "canary", ".", cwd=tmp_path, env=env)
    assert sorted(done.stdout.split()) == ["./.aws/config", "./.env", "./.git/config"]


def test_an_auto_run_file_comes_back_under_a_name_that_nothing_runs(site, tmp_path):
    script = """mkdir -p out; cd out; mkdir -p .vscode a/.git bare plain
        echo | tee .vscode/tasks.json .vscode/.envrc bare/HEAD result
        printf '[core]\\nfsmonitor = ./x\\n' | tee bare/config >plain/config
        printf '[core]\\nbare = false\\n' >a/.git/config"""
    done = site.cli("run", "--output", "got", "sh", "-c", script, cwd=tmp_path)
    assert tree(tmp_path / "got") == {
        *(".vscode.held/tasks.json", ".vscode.held/.envrc.held", "bare/config.held"),
        *("a/.git/config", "bare/HEAD", "plain/config", "result"),
    }
    assert (done.returncode, ".vscode.held" in done.stderr) == (0, True)


@pytest.mark.parametrize("path", ["../a", "/a", "b/../../a", "", "a\0"])
def test_a_returned_path_cannot_leave_the_directory(tmp_path, path):
    (got := tmp_path / "got").mkdir()
    with pytest.raises(HostError, match="not a plain relative path"):
        write_outputs(str(got), [File(path=path).SerializeToString()])
    write_outputs(str(got), [File(path="b/a").SerializeToString()])
    assert tree(tmp_path) == {"got/b/a"}


@pytest.mark.parametrize("name", ["NUL", "com1.txt", "a:b", ".envrc."])
def test_nor_is_it_a_device_or_another_name_on_windows(tmp_path, name):
    files = [File(path=name).SerializeToString()]
    with mock.patch("sys.platform", "win32"), pytest.raises(HostError, match="on this system"):
        write_outputs(str(tmp_path), files)
    write_outputs(str(tmp_path), files)
    assert tree(tmp_path) == {name}


def test_a_functions_inputs_are_never_wider_than_they_were_meant(site, tmp_path, monkeypatch):
    make(tmp_path, {"work/a": "x", "work/app.token": site.token})
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    options = site.options | {"token": None, "token_file": tmp_path / "work/app.token"}

    def call(inputs, name):
        return sandboxed(profile={"inputs": [inputs]}, **options)(content)(tmp_path / name)

    for directory in ("/", tmp_path):  # where hosts often start a server
        monkeypatch.chdir(directory)
        with pytest.raises(sandboxd.RequestError, match="whole home directory"):
            call("{project}", "work/a")
        with pytest.raises(sandboxd.RequestError, match="not an absolute path"):
            call("", "work/a")
    monkeypatch.chdir(Path(tmp_path, "work"))
    assert call("{project}", "work/a") == "x"
    with pytest.raises(sandboxd.RequestError, match="credentials for the daemon"):
        call("{project}", "work/app.token")
