"""sandboxd as users get it: installed outside the checkout, here with no network."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, need, toolbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # zig builds its C library first

PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]
MCP_CALL = [
    {
        "id": 1,
        "method": "initialize",
        "params": {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "test", "version": "1"},
        },
    },
    {"method": "notifications/initialized"},
    {
        "id": 2,
        "method": "tools/call",
        "params": {"name": "run_shell", "arguments": {"command": "echo $((6 * 7))"}},
    },
]


@pytest.fixture(scope="module")
def kit():
    return toolbox.installed("pythons") or pytest.skip("`make tools` installs the Pythons")


@pytest.fixture(scope="module")
def offline(tmp_path_factory, kit):
    """Runs an installer that has only the wheelhouse."""
    wheels = str(kit / "wheels")
    env = {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": "/usr/bin:/bin"}
    env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels}
    env |= {"UV_NO_CONFIG": "1", "UV_FIND_LINKS": wheels}

    def run(*argv, **more):
        done = subprocess.run(argv, env=env | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def repository(tmp_path_factory, offline):
    """The working tree, as a clone would have it."""
    copy = tmp_path_factory.mktemp("source") / "sandboxd"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    git = (need("git"), "-C", copy, "-c", "user.name=Test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], ["commit", "--message=All"]):
        offline(*git, *arguments)
    return copy


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, offline, repository):
    out = tmp_path_factory.mktemp("dist")
    offline(toolbox.tool("uv"), "build", "--no-index", "-p", sys.executable, "-o", out, repository)
    return next(out.glob("*.whl"))


def test_the_wheel_holds_the_protos_units_images_and_profiles(wheel):
    held = set(zipfile.ZipFile(wheel).namelist())
    for directory in ("protos", "systemd", "images"):
        files = [path for path in (ROOT / directory).rglob("*") if path.is_file()]
        assert files
        assert {f"sandboxd/{path.relative_to(ROOT)}" for path in files} <= held
    assert {"sandboxd/config/builtin.toml", "sandboxd/py.typed"} <= held


@pytest.mark.parametrize(
    ("installer", "source", "version"),
    [
        ("pip", "git", PYTHONS[0]),
        *(("uv", "wheel", version) for version in PYTHONS[1:-1]),
        ("uv", "git", PYTHONS[-1]),
    ],
)
def test_an_installation_serves_a_tool_call(
    installer, source, version, kit, offline, wheel, repository, own_daemon, tmp_path
):
    python = kit / f"bin/python{version}"
    what = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    programs = tmp_path / "bin"
    if installer == "pip":
        offline(python, "-m", "venv", "--without-pip", tmp_path)
        offline(python, "-m", "pip", "--python", tmp_path, "install", "--no-compile", what)
    else:
        dirs = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(programs)}
        offline(toolbox.tool("uv"), "tool", "install", "--no-index", "-p", python, what, **dirs)

    env = own_daemon.env | {"PATH": "/usr/bin:/bin"}
    result = _call_through_the_shim(programs / "sandboxd", env, own_daemon.project)
    assert "\n42\n" in result["content"][0]["text"]
    assert "seccomp" in result["_meta"]["sandboxd/report"]["enforced"]["layers"]
    assert Path(f"/proc/{own_daemon.pid}/exe").samefile(python)
    assert "Warning" not in own_daemon.log()

    unit = subprocess.check_output([programs / "sandboxd", "service", "unit"], env=env, text=True)
    assert f'ExecStart="{(programs / "sandboxd").resolve()}" serve' in unit


def _call_through_the_shim(program, env, cwd):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "mcp"], env=env, cwd=cwd, text=True, **pipes) as shim:
        for message in MCP_CALL:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=shim.stdin, flush=True)
            if "id" in message:
                reply = next(r for r in map(json.loads, shim.stdout) if "id" in r)
    return reply["result"]
