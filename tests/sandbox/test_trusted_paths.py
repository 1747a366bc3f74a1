"""A tool can neither create nor change what sandboxd later trusts or runs."""

import os
import subprocess
import sys

import pytest

from sandboxd.base.errors import RequestError
from tests.sandbox.conftest import Box

pytestmark = pytest.mark.also_root

SITE = f".local/lib/python3.{sys.version_info.minor}/site-packages"


def created(box, paths, **grants):
    """Has a tool write each of `paths`, and returns those that the host then has from it."""
    script = "".join(f"mkdir -p {path.parent}; echo planted >>{path}\n" for path in paths)
    box.sh(script, **grants)
    return [path for path in paths if path.exists() and "planted" in path.read_text()]


def test_a_home_with_no_config_gets_none_from_a_tool(own_daemon):
    home = own_daemon.home
    env = {"SANDBOXD_HOME": "", "XDG_RUNTIME_DIR": str(own_daemon.project)}
    names = [".config/sandboxd/sandboxd.toml", f"{SITE}/a.pth", "control"]
    names += [".config/systemd/user/sandboxd.service.d/a.conf", ".local/share/systemd/user/a"]
    script = "".join(f"mkdir -p {(home / n).parent}; touch {home / n}\n" for n in names)
    try:
        own_daemon.cli("run", "--write", home, "--", "sh", "-c", script, env=env)
    finally:
        own_daemon.cli("stop", env=env)
    assert [name for name in names if (home / name).exists()] == ["control"]


@pytest.mark.parametrize("backend", ["process", "container"])
def test_directories_are_guarded_wherever_variables_put_them(request, own_daemon, host, backend):
    own_daemon.env |= {"XDG_CONFIG_HOME": f"{host}/xdg", "XDG_STATE_HOME": f"{host}/a/state"}
    own_daemon.env |= {"PYTHONUSERBASE": f"{host}/python", "PYTHONPATH": f"{host}/modules"}
    engine = request.getfixturevalue("engine") if backend == "container" else None
    box = Box(own_daemon.start(), host, engine)
    names = ["xdg/sandboxd/sandboxd.toml", "xdg/systemd/user/sandboxd.service", "modules/a.py"]
    names += ["a/state/sandboxd/a", f"{SITE.replace('.local', 'python')}/a.pth", "xdg/other/a"]
    assert created(box, [host / name for name in names], write=[host]) == [host / "xdg/other/a"]


def test_naming_the_config_directory_does_not_let_a_tool_write_a_config(own_daemon, host):
    dirs = own_daemon.start().dirs
    (dirs.config_dir / "work").mkdir()
    own_daemon.sh(
        f"echo '' >{dirs.config}; touch {dirs.config_dir}/work/a",
        write=[dirs.config_dir, dirs.config_dir / "work"],
    )
    assert not dirs.config.exists()
    assert (dirs.config_dir / "work/a").exists()


@pytest.mark.parametrize("source", ['file = "{}"', 'command = ["sh", "{}"]'])
def test_a_missing_file_of_a_secret_cannot_be_supplied_by_a_tool(box, source):
    path = box.host / "sub/token"
    box.configure(f"[profiles.other]\nsecrets.T = {{ {source.format(path)} }}")
    with pytest.raises(RequestError, match=f"could create {path}.*create it"):
        box.sh("true", write=[box.host])
    box.files({"sub/token": "echo real"})
    assert created(box, [path, box.host / "sub/a"], write=[box.host]) == [box.host / "sub/a"]


def test_what_a_secrets_command_runs_is_read_only(own_daemon, host):
    own_daemon.env["PATH"] = f"{host}/absent:{host}/bin:{own_daemon.env['PATH']}"
    box = Box(own_daemon.start(), host)
    box.files({"bin/other": "", "src/get": f"#!{host}/src/shell\n", "src/shell": "", "inner": ""})
    (host / "bin/get").symlink_to("../src/get")
    box.configure(f"""
        [profiles.other]
        secrets.A = {{ command = ["get"] }}
        secrets.B = {{ command = ["sh", "-c", "{host}/inner|head -1"] }}
    """)
    names = ["absent/get", "bin/head", "src/get", "src/shell", "inner", "src/control"]
    assert created(box, [host / name for name in names], write=[host]) == [host / "src/control"]


def test_a_link_planted_in_an_earlier_call_moves_no_grant_after_a_restart(own_daemon, host):
    box = Box(own_daemon.start(), host)
    box.files({"secret/a": "canary", "work/data/a": "note"})
    box.sh(f"cd {host}/work; mv data old; ln -s ../secret data", write=[host / "work"]).check()
    own_daemon.stop()
    own_daemon.start()
    with pytest.raises(RequestError, match=f"leads to {host}/secret; grant that path"):
        box.sh("true", read=[host / "work/data"])
    assert box.sh(f"cat {host}/secret/a", read=[host / "secret"]).stdout == b"canary"


def test_a_link_planted_in_a_project_moves_no_other_profiles_grant(box):
    box.files({"secret/a": "canary", "work/a": ""})
    box.configure('[profiles.writer]\nwrite = ["{project}"]')
    with box.daemon.client(project=box.host / "work") as client:
        client.run(["ln", "-s", "../secret", f"{box.host}/work/data"], profile="writer").check()
    with pytest.raises(RequestError, match="a link that a tool could have made"):
        box.sh("true", read=[box.host / "work/data"])


def test_the_users_own_link_works_until_a_tool_moves_it(process):
    host = process.files({"real/a": "note", "work/sub/a": ""})
    for link in ("work/data", "work/sub/data"):
        (host / link).symlink_to(host / "real")
    process.sh("sleep 0.02").check()  # files are stamped by a coarse clock
    process.sh(f"cd {host}/work; touch a; mv sub moved", write=[host / "work"]).check()
    assert process.sh(f"cat {host}/work/data/a", read=[host / "work/data"]).stdout == b"note"
    with pytest.raises(RequestError, match="a link that a tool could have made"):
        process.sh("true", read=[host / "work/moved/data"])
    assert os.path.islink(host / "work/moved/data")


def test_a_dot_entry_is_no_input_of_a_function_unless_inputs_names_it(own_daemon):
    (token := own_daemon.home / ".token").write_text("token")
    (own_daemon.project / "served.py").write_text(f"""
from sandboxd import InputFile, sandboxed

@sandboxed(profile={{"inputs": ["~/.token"]}})
def named(file: InputFile):
    return file.read_text()

@sandboxed(profile={{"inputs": ["~"]}})
def broad(file: InputFile):
    return file.read_text()

if __name__ == "__main__":
    print(named("{token}"), flush=True)
    print(broad("{token}"))
""")
    command = [sys.executable, own_daemon.start().project / "served.py"]
    done = subprocess.run(command, env=own_daemon.env, capture_output=True, text=True)
    assert (done.stdout, f"{token} is private" in done.stderr) == ("token\n", True)


@pytest.mark.root
def test_guards_hold_under_a_second_mount(own_daemon, host):
    for name in (".token", "a"):
        (own_daemon.home / name).write_text(name)
    own_daemon.configure("# canary")
    script = f"""
        mount --bind {own_daemon.home.parent} {host}
        sandboxd run --read {host} cat {host}/home/.token {host}/sandboxd/*.toml {host}/home/a
    """
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script], env=own_daemon.env, capture_output=True
    )
    assert done.stdout == b"a"
