"""The client side, as far as Linux can stand in for macOS and Windows."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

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


def test_what_needs_a_local_daemon_says_so(site, platform):
    for words in ("serve", "pins diff x --json", "run true", "mcp", "tools"):
        done = run(site, platform, "sandboxd", *words.split(), remote=False)
        assert done.returncode in (1, 125)
        assert done.stderr.startswith("sandboxd: this needs a daemon on this machine"), done.stderr
