"""A program brings its installation along, and nothing that lies beside it."""

import subprocess

import pytest

pytestmark = pytest.mark.also_root


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def venv(process):
    """At the root of a project, as `python -m venv .` makes it."""
    root = process.files({"project/.env": "canary"}) / "project"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", root], check=True)
    (next(root.glob("lib/*/site-packages")) / "installed.py").write_text("print('imported')")
    return root


def test_with_no_marker_only_the_executable_is_mounted(process):
    process.files({"tools/secret": "canary"})
    script = executable(process.host / "tools/run", f"#!/bin/sh\nls {process.host}/tools")
    assert process.daemon.run([script]).stdout == b"run\n"


def test_a_script_gets_the_environment_that_its_first_line_names(process, venv):
    code = f"import installed, os; print(os.path.exists('{venv}/.env'))"
    script = executable(venv / "bin/tool", f"#!{venv}/bin/python\n{code}")
    (link := process.host / "bin/tool").parent.mkdir()
    link.symlink_to(script)
    done = process.daemon.cli("run", "--", "tool", env={"PATH": f"{link.parent}:/usr/bin"})
    assert done.stdout == "imported\nFalse\n"


def test_a_node_package_gets_its_neighbours_and_not_the_project(process):
    process.files({".env": "canary", "node_modules/other/a": "neighbour"})
    script = f"#!/usr/bin/env sh\ncd {process.host}; cat node_modules/other/a .env"
    tool = executable(process.host / "node_modules/tool/cli", script)
    assert process.daemon.run([tool]).stdout == b"neighbour"


def test_the_home_directory_is_never_a_runtime(own_daemon):
    (own_daemon.home / "conda-meta").mkdir()
    (own_daemon.home / "secret").write_text("canary")
    script = executable(
        own_daemon.home / "bin/tool", f"#!/bin/sh\necho ran; cat {own_daemon.home}/secret"
    )
    assert own_daemon.start().run([script]).stdout == b"ran\n"


def test_a_tool_cannot_plant_its_way_to_a_host_file(process):
    secret = executable(process.host / "private/secret", "#!/bin/sh\necho canary")
    work = process.host / "work"
    script = executable(work / "script", f"#!{secret}\n")
    (work / "link").symlink_to(secret)
    process.configure(write=[work])
    assert [process.daemon.run([p]).stdout for p in (script, work / "link")] == [b"", b""]
    assert process.daemon.run([secret]).stdout == b"canary\n"


def test_another_project_is_not_mistaken_for_an_installation(process):
    process.files({"other/lib/modules/a": "", "other/pkg/tool/a": "", "other/.env": "canary"})
    script = executable(process.host / "other/bin/dev", f"#!/bin/sh\nls -A {process.host}/other")
    assert process.daemon.run([script]).stdout == b"bin\n"


def test_toolchains_are_what_the_callers_path_leads_to(process, venv):
    executable(process.host / "own/bin/greet", "#!/bin/sh\necho hello")
    env = {"PATH": f"{venv}/bin:{process.host}/own/bin:/usr/bin"}
    command = (
        "run",
        "--",
        "sh",
        "-c",
        f"greet; python -m installed; cat {venv}/.env; touch {venv}/bin/a",
    )
    assert process.daemon.cli(*command, env=env).stdout == ""
    process.configure("toolchains = true")
    assert process.daemon.cli(*command, env=env).stdout == "hello\nimported\n"
    assert not (venv / "bin/a").exists()


def test_the_git_identity_is_passed_in_and_no_credential(own_daemon):
    (own_daemon.home / ".gitconfig").write_text(
        '[user]\nname = "A \\"B\\" C"\nemail = a@example.org\n[http]\nextraHeader = canary\n'
    )
    seen = own_daemon.start().run(["git", "config", "--list"], profile="project").stdout
    assert b'user.name=A "B" C\nuser.email=a@example.org\n' in seen
    assert b"canary" not in seen
