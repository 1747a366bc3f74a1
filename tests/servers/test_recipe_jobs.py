"""Each recipe's job, with the real package: run directly, and then imported into a sandbox.

The two runs must agree in their results, in the files that they leave and in what the API receives.
"""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from difflib import unified_diff
from pathlib import Path

import pytest
import tomlkit

from sandboxd.admin.importing import importer
from sandboxd.admin.importing.config_editor import ConfigEditor
from sandboxd.admin.importing.host_config import HostConfig
from tests.servers.recipe_jobs import JOBS, TOKEN
from tests.servers.test_real_servers import plain, postgres
from tests.support import need
from tests.support.daemon import Daemon
from tests.support.mcp_host import Host, whole_text
from tests.support.mocks import HttpMock, public_address, write_authority
from tests.support.toolbox import installed, tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as own:
        yield own.start()


class Api:
    """Answers for a job's hostnames, on the web's ports of an address that looks public."""

    def __init__(self, routes, stack):
        self.routes, self.address, self.requests = routes, public_address(), []
        self.hostnames = sorted({route.partition("/")[0] for route in routes})
        for port, names in ((80, ()), (443, self.hostnames)) if routes else ():
            mock = stack.enter_context(HttpMock(address=self.address, port=port, tls=names))
            mock.fallback = self._answer

    def _answer(self, exchange):
        target = exchange.headers["Host"] + exchange.path
        found = next((one for start, one in self.routes.items() if target.startswith(start)), None)
        if found is None:
            return exchange.reply(status=404)
        tokens = sorted(value for value in exchange.headers.values() if TOKEN in value)
        self.requests.append([exchange.command, target, tokens, exchange.body.decode()])
        body, kind = (found, "text/html") if isinstance(found, str) else (json.dumps(found), None)
        return exchange.reply(body.encode(), headers={"Content-Type": kind or "application/json"})


def program(name):
    for kit in ("npm", "tool-lists", "recipes-npm"):
        if (root := installed(kit)) and (package := root / "node_modules" / name).is_dir():
            scripts = json.loads((package / "package.json").read_text())["bin"]
            script = scripts if isinstance(scripts, str) else next(iter(scripts.values()))
            return [tool("node"), str(package / script)]
    return [tool(name)]


def with_own_hosts_file(path, command):
    """The sealed network has no DNS, so a direct run gets the mock's names in /etc/hosts."""
    own_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    script = 'mount --bind "$0" /etc/hosts && exec setpriv --ambient-caps=-all "$@"'
    return ["unshare", "--mount", *own_user, "sh", "-c", script, str(path), *command]


def different_parts(one, other):
    """Shorter than pytest's own account of two long lines."""
    lines = unified_diff(*(re.split(r"\\+n|\n", text) for text in (one, other)), n=0, lineterm="")
    return "\n".join(lines)


def yes(_):
    return {"action": "accept", "content": {"approve": True}}


class Run:
    def __init__(self, title, job, daemon, stack):
        self.title = title
        self.job, self.daemon, self.api = job, daemon, Api(job.api, stack)
        self.values = {"HOME": daemon.home, "PROJECT": daemon.project}
        if "$POSTGRES" in job.command:
            self.values["POSTGRES"] = stack.enter_context(postgres())[0]
        if "$CHROMIUM" in job.command:
            self.values["CHROMIUM"] = need("chromium")
        name, *arguments = self.filled(job.command).split()
        self.command, self.env = [*program(name), *arguments], self.filled(job.env)
        roots = {"roots": [{"uri": daemon.project.as_uri()}]}
        self.answers = {"on_elicit": yes, "on_roots": (lambda _: roots) if job.roots else None}
        self.authority = str(write_authority(daemon.home.parent))

    def filled(self, value):
        text = re.sub(r"\$([A-Z]+)", lambda found: str(self.values[found[1]]), json.dumps(value))
        return json.loads(text)

    def prepare(self):
        self.api.requests.clear()
        for directory in (self.daemon.home, self.daemon.project):
            shutil.rmtree(directory)
            directory.mkdir()
        subprocess.run(["git", "init", "-q", self.daemon.project], check=True)
        for name, content in self.filled(self.job.files).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)

    def directly(self):
        names = self.daemon.home.parent / "hosts"
        names.write_text(
            f"127.0.0.1 localhost\n{self.api.address} {' '.join(self.api.hostnames)}\n"
        )
        trust = dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"), self.authority)
        command = with_own_hosts_file(names, self.command)
        # Some leave a directory of a fixed name there, which another user's run could not use.
        (temporary := self.daemon.home.parent / "tmp").mkdir(exist_ok=True)
        env = self.env | trust | {"TMPDIR": str(temporary)}
        return Host(self.daemon, command=command, env=env, **self.answers)

    def imported(self):
        daemon, path = self.daemon, self.daemon.home / ".claude.json"
        entry = {"command": self.command[0], "args": self.command[1:], "env": self.env}
        path.write_text(json.dumps({"mcpServers": {self.title: entry}}))
        daemon.configure("[daemon]\nparked = 1")
        self.do_import(path)
        config = tomlkit.parse(daemon.dirs.config.read_text())
        assert TOKEN not in config.as_string()
        if self.api.hostnames:  # this only stands in for DNS and the public authorities
            profile = config["profiles"][config["servers"][self.title]["profile"]]
            profile["resolve"] = dict.fromkeys(self.api.hostnames, self.api.address)
            profile["authorities"] = [self.authority]
        config["servers"][self.title]["startup_time"] = "2m"
        assert "full_start" not in config["servers"][self.title]  # only the user allows it
        if self.title in ("sqlite", "supabase"):  # stands in for the trial start and its question
            config["servers"][self.title]["full_start"] = True
        daemon.configure(config.as_string())
        arguments = json.loads(path.read_text())["mcpServers"][self.title]["args"]
        return Host(daemon, *arguments[1:], **self.answers)

    def do_import(self, path):
        """Without the trial start, which the first call repeats."""
        editor = ConfigEditor(self.daemon.dirs, str(self.daemon.home))
        plan = importer.make_plan(HostConfig(path, self.daemon.home), editor, (), ask=True)
        (addition,) = plan.additions.values()
        assert not any("does not know it" in note for note in addition.notes)
        with ExitStack() as undo:
            editor.write_secrets(undo, None)
            importer.apply(plan, editor, undo)
            undo.pop_all()

    def outcome(self, start):
        """All that the user and the service can see of the job, and the questions asked."""
        self.prepare()
        results, said = [], [""]
        with start() as host:
            assert host.tools()
            for name, arguments in self.job.steps:
                given = arguments(said[-1]) if callable(arguments) else self.filled(arguments)
                results.append(plain(host.call(name, given)))
                if self.job.note and self.job.note in results[-1]["content"][-1].get("text", ""):
                    results[-1]["content"].pop()
                    results[-1].get("structuredContent", {}).pop("sandboxd_notes", None)
                said.append(whole_text(results[-1]))
                assert not results[-1].get("isError"), said
            assert self.job.expect in "".join(said), said
            sizes = [Path(name).stat().st_size for name in self.filled(self.job.makes)]
        assert all(sizes)
        # A server may fetch the same description of itself at each start.
        requests = sorted(set(map(json.dumps, self.api.requests)))
        seen = json.dumps({"results": results, "requests": requests}, indent=1)
        asked = (one for one in host.questions if one["method"] == "elicitation/create")
        return re.sub(self.job.varies, "", seen), [one["params"]["message"] for one in asked]


@pytest.mark.parametrize("name", JOBS)
def test_a_recipes_job_gives_the_same_result_as_outside(daemon, name):
    with ExitStack() as stack:
        run = Run(name, JOBS[name], daemon, stack)
        outside, _ = run.outcome(run.directly)
        inside, questions = run.outcome(run.imported)
    assert not (differences := different_parts(outside, inside)), differences
    assert (TOKEN in outside) == (TOKEN in json.dumps([run.command, run.env]))
    # To the daemon these jobs are one conversation, in which an earlier one has read private data.
    about_grants = [one for one in questions if not re.search("@destructive|private data", one)]
    assert len(about_grants) == run.job.questions, about_grants


def test_sqlite_lists_its_tools_after_an_import_with_a_trial_start(own_daemon):
    own_daemon.start()
    (data := own_daemon.home / "data").mkdir()
    entry = {"command": tool("mcp-server-sqlite"), "args": ["--db-path", f"{data}/a.db"]}
    (own_daemon.home / ".claude.json").write_text(json.dumps({"mcpServers": {"db": entry}}))
    assert own_daemon.cli("import", "--write", "--yes").returncode == 0
    arguments = json.loads((own_daemon.home / ".claude.json").read_text())["mcpServers"]["db"]
    with Host(own_daemon, *arguments["args"][1:]) as host:
        assert "read_query" in [one["name"] for one in host.tools()]
