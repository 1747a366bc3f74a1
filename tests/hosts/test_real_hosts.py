"""What reaches the model in Claude Code, Codex and Gemini CLI, after `sandboxd setup`."""

import json
import re
import subprocess
import threading
from urllib.request import urlopen

import pytest

from tests.hosts.agents import AGENTS, Codex, Gemini, play
from tests.projects.registries import Registry
from tests.support import need, toolbox, wait_until
from tests.support.daemon import BIN
from tests.support.mocks import GitMock, public_address
from tests.support.terminal import Screen

pytestmark = pytest.mark.slow

CONFIG = """
    clients.default = { allow = ["*"], ask = ["run_python"] }

    [tools.propose]
    command = ["sh", "-c", 'touch new; echo {{\\"files\\": 1}}']
    profile = "project-review"
    output_schema = { type = "object", properties.files = {}, additionalProperties = false }
"""
SHOP = {
    ".gitignore": ".venv\n__pycache__\n",
    "requirements.txt": "greet\n",
    "price.py": "def total(*prices):\n    return max(prices)\n",
    "test_price.py": "import greet, price, unittest\n"
    "class Price(unittest.TestCase):\n"
    "    def test_total(self): self.assertEqual(price.total(2, 3), 5)\n",
}


def set_up(agent, daemon):
    daemon.env["PATH"] = f"{BIN}:/usr/bin:/bin"
    agent.install(daemon.home)
    done = daemon.cli("setup", "--yes", "--disable-host-shell", "--host", agent.name)
    assert done.returncode == 0, done.stdout + done.stderr


def shell(command, **options):
    return "run_shell", {"command": command, **options}


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)
def test_all_that_the_model_must_know_reaches_it(own_daemon, agent):
    daemon = own_daemon

    def script(model):
        assert agent.own_shell not in model.tools
        description = model.tool("run_shell")["description"]
        for fact in (f"directory: {daemon.project}", "registries", "30m", "The shell lasts"):
            assert fact in description

        # On a port about which nobody is asked.
        said = yield shell("cd /tmp; seq 300000; curl -sS http://blocked.test:81/; exit 1")
        assert len(said) < 32_000
        told = ["[exit code 1]", "refused network blocked.test", "300000", "curl: (", "[usage: "]
        assert re.search(".*".join(map(re.escape, told)), said, re.DOTALL), said
        name, offset = re.search(r"read_result with id (\w+) and offset (\d+)", said).groups()
        said = yield "read_result", {"id": name, "offset": int(offset)}
        start, end = map(int, re.search(r"bytes (\d+) to (\d+)", said).groups())
        assert (start, end - start > 8000) == (int(offset), True)
        assert "".join(f"{number}\n" for number in range(1, 20000))[start:end] in said
        said = yield shell("pwd; seq 300000")
        assert ("/tmp\n1\n" in said, "read_result" in said, len(said) < 32_000) == (True,) * 3

        said = yield "propose", {}
        assert re.search(r'"files": ?1', said)
        assert "writes were held back" in said

        program = "run_python", {"code": "print(6 * 7)"}
        approval = re.search(r"sandboxd approve (\w+)", (yield program))[1]
        assert daemon.cli("approve", "--yes", approval).returncode == 0
        assert "\n42\n" in (yield program)

    daemon.configure(CONFIG)
    set_up(agent, daemon)
    play(agent, daemon, script)


def test_gemini_lists_it_as_connected_with_no_daemon_and_a_server_that_is_slow(own_daemon):
    own_daemon.configure('servers.slow.command = ["sleep", "60"]')
    set_up(Gemini(), own_daemon)
    own_daemon.stop()
    env = own_daemon.env | Gemini().command("")[1]
    command = [*toolbox.node_tool("gemini"), "mcp", "list"]
    done = subprocess.run(command, env=env, cwd=own_daemon.project, capture_output=True, text=True)
    assert re.search("sandboxd.* - Connected", done.stdout + done.stderr), done
    wait_until(lambda: own_daemon.pid)  # or it would start after the test


def test_an_agent_clones_installs_tests_fixes_serves_and_commits(own_daemon, tmp_path):
    daemon, agent = own_daemon, Codex()
    need("git")

    def script(_):
        said = yield shell(f"git clone -q {remote.url(path='/repo.git')} shop && cd shop && ls")
        assert "price.py" in said
        venv = "python3 -m venv --without-pip .venv && . .venv/bin/activate"
        said = yield shell(f"{venv} && pip --python .venv/bin/python install -r requirements.txt")
        assert "Successfully installed greet" in said
        said = yield shell("python -m unittest")
        assert ("[exit code 1]" in said, "AssertionError: 3 != 5" in said) == (True, True)
        assert "\nOK\n" in (yield shell("sed -i s/max/sum/ price.py; python -Bm unittest"))

        said = yield shell("python -m http.server 8000", background=True)
        job = {"job": int(re.search(r"job (\d+) is running", said)[1])}
        said += "" if "Serving" in said else (yield "read_job", job | {"until": "Serving"})
        assert 'publish = ["8000"]' in said.replace('\\"', '"')
        assert "sum(prices)" in (yield shell("curl -sS localhost:8000/price.py"))
        with pytest.raises(OSError, match="refused"):
            urlopen("http://127.0.0.1:8000/")
        assert "GET /price.py" in (yield "stop_job", job)
        said = yield shell("git commit -qam 'Add the prices up' && git status --short")
        assert "[exit code 0]\n[no output]" in said

    def answer_for_always():
        """The user, who has `sandboxd watch` open."""
        screen.wait_for(f"connect to {remote.address}")
        screen.type_until("a", lambda: remote.address in daemon.dirs.config.read_text())

    with (
        GitMock(tmp_path, address=public_address(), port=80) as remote,
        Registry() as index,
        Screen(daemon, f"{BIN}/sandboxd watch", size=(40, 160)) as screen,
    ):
        (daemon.home / ".gitconfig").write_text("[user]\nname = Me\nemail = me@example.org\n")
        (pip := daemon.home / ".config/pip").mkdir(parents=True)
        (pip / "pip.conf").write_text(f"[global]\nindex-url = {index.base}/simple\n")
        for name, content in SHOP.items():
            (tmp_path / "seed" / name).write_text(content)
        publish = "git add .; git commit -qm Shop; git push -q ../repo.git main"
        subprocess.run(["sh", "-ec", publish], cwd=tmp_path / "seed", env=daemon.env, check=True)
        set_up(agent, daemon)
        screen.wait_for("STARTED")
        threading.Thread(target=answer_for_always, daemon=True).start()
        play(agent, daemon, script)
    log = ["git", "-C", daemon.project / "shop", "log", "-1", "--format=%an: %s"]
    assert subprocess.check_output(log, text=True) == "Me: Add the prices up\n"
    wait_until(lambda: json.loads(daemon.cli("status", "--json").stdout)["connections"] == 0)
