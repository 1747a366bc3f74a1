"""`sandboxd run --profile project` in an ordinary repository, with no config."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import need
from tests.support.toolbox import tool

pytestmark = pytest.mark.also_root

TESTS = """
import subprocess, sys
from shop import total

def test_total(tmp_path, capfd):
    subprocess.run([sys.executable, "-c", "print('child')"], cwd=tmp_path, check=True)
    assert capfd.readouterr().out == "child\\n"
    assert total([1, 2]) == 3
"""
NODE_TESTS = """
require("node:test")("adds", () => require("node:assert").equal(require("./shop")([1, 2]), 3));
"""


@pytest.fixture
def git(daemon, repository):
    def run(*arguments):
        argv = [need("git"), "-C", repository, *arguments]
        return subprocess.check_output(argv, env=daemon.env, text=True)

    run("config", "--global", "user.name", "Test User")
    run("config", "--global", "user.email", "test@example.org")
    run("init", "--quiet")
    yield run
    (daemon.home / ".gitconfig").unlink()


@pytest.fixture
def repository(tmp_path):
    scripts = {"pretest": "check-style", "test": "node --test shop.test.js"}
    files = {
        "shop.py": "total = sum\n",
        "test_shop.py": TESTS,
        "shop.js": "module.exports = prices => prices.reduce((a, b) => a + b);\n",
        "shop.test.js": NODE_TESTS,
        "package.json": json.dumps({"name": "shop", "scripts": scripts}),
        "node_modules/.bin/check-style": "#!/usr/bin/env node\nconsole.log('styled');\n",
        ".gitignore": "node_modules\n__pycache__\n.venv\n",
    }
    for name, text in files.items():
        (path := tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    return tmp_path / "shop"


@pytest.fixture
def run(daemon, repository, git):
    def run(*argv, first_on_path=None):
        env = {"PATH": f"{first_on_path}:{daemon.env['PATH']}"} if first_on_path else {}
        done = daemon.cli("run", "--profile", "project", "--", *argv, cwd=repository, env=env)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    return run


def test_pytest_from_the_callers_environment(run, repository):
    assert "1 passed" in run("pytest")
    assert (repository / ".pytest_cache").is_dir()


@pytest.mark.slow
def test_a_virtual_environment_in_the_project_whose_python_lies_elsewhere(run, repository):
    python = tool("python3.13")
    subprocess.run([python, "-m", "venv", "--without-pip", repository / ".venv"], check=True)
    script = "import shop, sqlite3, ssl, sys; print(sys.version_info.minor)"
    assert run(".venv/bin/python", "-c", script) == "13\n"


@pytest.mark.parametrize("where", ["system", pytest.param("own directory", marks=pytest.mark.slow)])
def test_npm_test(run, where):
    node = Path(need("npm") if where == "system" else tool("node"))
    output = run("npm", "test", first_on_path=node.parent)
    assert "styled" in output
    assert "pass 1" in output


def test_git_commit_runs_the_hooks_and_signs_with_the_users_name(run, git, repository):
    (hook := repository / ".git/hooks/pre-commit").write_text("#!/bin/sh\ntouch .git/checked\n")
    hook.chmod(0o755)
    run("git", "add", ".")
    run("git", "commit", "--quiet", "--message", "Open the shop")
    assert git("log", "--format=%an <%ae> %s") == "Test User <test@example.org> Open the shop\n"
    assert (repository / ".git/checked").exists()
    assert git("status", "--porcelain") == ""
    assert git("fsck") == ""
