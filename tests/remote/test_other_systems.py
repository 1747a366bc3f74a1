"""The client side, as far as Linux can stand in for macOS and Windows."""

import runpy
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT
from tests.support.mcp_host import text

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("platform", ["darwin", "win32"])]


def command(platform, *words):
    return [sys.executable, Path(__file__).with_name("other_system.py"), platform, *words]


def run(site, platform, *words, remote=True):
    env = site.elsewhere.env | (site.env if remote else {})
    return subprocess.run(
        command(platform, *words), env=env, input="in", capture_output=True, text=True
    )


def test_the_python_api(site, platform, tmp_path):
    (tmp_path / "a").write_text("file")
    (script := tmp_path / "app.py").write_text(
        textwrap.dedent(f"""
            import asyncio, sandboxd
            from sandboxd import InputFile, sandboxed

            @sandboxed(profile={{"inputs": ["{tmp_path}"]}})
            def read(path: InputFile) -> str:
                return path.read_text()

            async def main():
                async with sandboxd.AsyncClient() as client:
                    print((await client.run(["cat"], stdin="async")).stdout.decode())

            if __name__ == "__main__":
                [getattr(sandboxd, name) for name in sandboxd.__all__]
                print(sandboxd.Client().run(["cat"], stdin="blocking").stdout.decode())
                print(read("{tmp_path}/a"))
                asyncio.run(main())
        """)
    )
    done = run(site, platform, script)
    assert done.stdout.split() == ["blocking", "file", "async"], done.stderr
    assert "set SANDBOXD_ADDRESS" in run(site, platform, script, remote=False).stderr


def test_the_commands(site, platform, tmp_path):
    words = ["run", "--input", __file__, "--output", tmp_path, "sh", "-c", "cat; touch out/a"]
    done = run(site, platform, "sandboxd", *words)
    assert (done.returncode, done.stdout, done.stderr) == (0, "in", "")
    assert (tmp_path / "a").exists()
    assert (
        "42"
        in run(site, platform, "sandboxd", "call", "run_shell", '{"command": "echo 42"}').stdout
    )
    assert "run_shell" in run(site, platform, "sandboxd", "tools").stdout
    assert "Only on Linux" in run(site, platform, "sandboxd", "--help").stdout
    with site.host(command=command(platform, "sandboxd", "mcp")) as host:
        assert text(host.call("run_shell", {"command": "echo 42"})) == "42\n"


def test_a_directorys_secrets_stay_behind(site, platform, tmp_path):
    (tmp_path / ".env").write_text("A=1")
    (tmp_path / "a").touch()
    done = run(site, platform, "sandboxd", "run", "--input", tmp_path, "ls", "-A", tmp_path.name)
    assert done.stdout == "a\n", done.stderr


def test_what_needs_a_local_daemon_says_so(site, platform):
    for words in ("serve", "pins diff x --json", "run true", "mcp", "tools"):
        done = run(site, platform, "sandboxd", *words.split(), remote=False)
        assert done.returncode in (1, 125)
        assert done.stderr.startswith("sandboxd: this needs a daemon on this machine"), done.stderr


def test_installing_needs_no_compiler(platform, monkeypatch):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = map(
        Requirement, settings["build-system"]["requires"] + settings["project"]["dependencies"]
    )
    there = {
        one.name
        for one in wanted
        if not one.marker or one.marker.evaluate({"sys_platform": platform})
    }
    assert "grpcio" in there
    assert not there & {"ziglang", "pyseccomp", "jeepney", "secretstorage"}

    # hatchling is there only during a build.
    interface = SimpleNamespace(BuildHookInterface=object)
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", interface)
    hook, build_data = runpy.run_path(ROOT / "hatch_build.py")["CompileHook"](), {}
    with mock.patch("sys.platform", platform):
        hook.initialize("standard", build_data)
    assert not build_data
