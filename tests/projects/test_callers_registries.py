"""`network = ["@registries"]` follows the settings of the caller's own package managers."""

import gzip
import json
import sys
from pathlib import Path

import pytest

from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from sandboxd.egress.registry_links import file_urls, link_to, with_links
from sandboxd.egress.shared import Egress
from sandboxd.policy.network import NetworkPolicy
from sandboxd.servers.packages import managers
from sandboxd.servers.packages.user_programs import UserPrograms
from tests.projects.registries import WHEEL, Registry, wheel
from tests.support import need
from tests.support.mocks import HttpMock, public_address, write_authority
from tests.support.toolbox import tool

CONFIG = '[profiles.project]\nnetwork = ["@registries"]'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def shell(daemon, script):
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    return daemon.cli("run", "--profile", "project", "sh", "-ec", script, env={"PATH": path})


@pytest.mark.slow
def test_pip_reads_a_private_mirror_and_its_file_host_and_nothing_else(own_daemon):
    need("curl")
    daemon = own_daemon
    with (
        HttpMock({f"/{WHEEL}": lambda e: e.reply(wheel())}, tls=["localhost"]) as files,
        HttpMock(tls=["localhost"]) as index,
        HttpMock() as other,
    ):
        pages = {"/simple/": "greet/", "/simple/greet/": files.url("localhost", f"/{WHEEL}")}

        def page(exchange):
            known = (
                exchange.path in pages
                and exchange.headers["Authorization"] == "Basic bWU6aHVudGVyMg=="
            )
            body = f'<a href="{pages.get(exchange.path)}">{WHEEL}</a>'.encode()
            exchange.reply(body, 200 if known else 404, {"Content-Type": "text/html"})

        index.fallback = page
        write(
            daemon.home / ".config/pip/pip.conf",
            f"[global]\nindex-url = https://me:hunter2@localhost:{index.port}/simple\n"
            f"cert = {write_authority(daemon.home)}\ndisable-pip-version-check = true\n",
        )
        write(daemon.project / ".npmrc", f"registry={other.url('localhost')}")
        daemon.configure(CONFIG)
        done = shell(
            daemon,
            "pip install -q --target lib greet; python lib/greet.py; cat ~/.config/pip/*; env",
        )
        assert (done.stdout[:6], "hunter2" in done.stdout) == ("hello\n", False), done.stderr
        done = shell(
            daemon, f"curl -sd x {index.url('localhost')}; curl -s {other.url('localhost')}"
        )
        assert "a registry is only read from" in done.stdout
    assert {one.method for one in index.requests} == {"GET"}
    assert (other.requests, files.requests[0].headers["Authorization"]) == ([], None)


@pytest.mark.slow
def test_npm_installs_from_the_users_registry_with_a_token_that_stays_outside(own_daemon):
    need("npm")
    with Registry() as registry:
        place = f"//127.0.0.1:{registry.port}/npm/"
        write(own_daemon.home / ".npmrc", f"registry=http:{place}\n{place}:_authToken=hunter2\n")
        own_daemon.configure(CONFIG)
        done = shell(
            own_daemon, "echo {} >package.json; npm i -s greet; node -r greet -e 0; cat ~/.npmrc"
        )
    assert (done.stdout[:6], "hunter2" in done.stdout) == ("hello\n", False), done.stderr
    assert "refused" not in done.stderr
    assert {r.headers["Authorization"] for r in registry.requests if r.method == "GET"} == {
        "Bearer hunter2"
    }


@pytest.mark.slow
def test_each_manager_names_its_default_or_its_mirror(tmp_path):
    need("mvn")
    path = ":".join(str(Path(tool(name)).parent) for name in ("uv", "go", "cargo"))
    programs = UserPrograms(str(tmp_path), path, ())
    ask = lambda: managers.ask_all(programs, {"HOME": str(tmp_path)}).registries  # noqa: E731
    assert {one.kind for one in ask()} == {"python", "npm", "cargo", "go", "maven"}
    mirror = "<mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.test/</url></mirror>"
    for name, text in {
        ".config/pip/pip.conf": "[install]\nindex-url = https://pip.test/",
        ".config/uv/uv.toml": 'index = [{ url = "https://uv.test/", default = true }]',
        ".npmrc": "registry=https://npm.test/\n@acme:registry=https://acme.test/",
        ".cargo/config.toml": 'source.crates-io.replace-with = "m"\n'
        'source.m.registry = "sparse+https://cargo.test/"',
        ".config/go/env": "GOPROXY=https://go.test,direct\nGOSUMDB=off",
        ".m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>",
    }.items():
        write(tmp_path / name, text)
    names = ("pip", "uv", "npm", "acme", "cargo", "go", "maven")
    assert {one.url for one in ask()} == {f"https://{name}.test/" for name in names}


def test_only_what_the_registry_itself_wrote_is_a_link():
    version = {"dist": {"tarball": "https://files.test/a"}, "x": {"dist": {"tarball": "https://e"}}}
    page = json.dumps({"homepage": "https://e", "versions": {"1": version}}).encode()
    assert (
        file_urls("npm", page) == file_urls("npm", gzip.compress(page)) == ["https://files.test/a"]
    )
    assert file_urls("npm", b"[" * 100_000) == file_urls("cargo", b"\x1f\x8b") == []


def test_only_an_internal_registry_may_link_to_an_internal_address():
    assert link_to("http://10.0.0.1/", internal=True, is_redirect=True)
    assert not link_to("http://10.0.0.1/", internal=False, is_redirect=True)
    assert not link_to("http://169.254.1.1/", internal=True, is_redirect=True)


@pytest.mark.slow
def test_uv_cargo_and_go_fetch_also_where_the_registry_redirects(own_daemon):
    daemon, home = own_daemon, own_daemon.home
    path = ":".join(str(Path(tool(name)).parent) for name in ("uv", "go", "cargo"))
    with Registry() as registry, HttpMock(address=public_address(), port=80) as storage:
        storage.routes["/stored"] = lambda exchange: exchange.reply(wheel())
        moved = {"Location": storage.url(path="/stored")}
        registry.routes[f"/{WHEEL}"] = lambda exchange: exchange.reply(status=302, headers=moved)
        write(home / ".config/uv/uv.toml", f'index-url = "{registry.base}/simple"')
        write(home / ".config/go/env", f"GOPROXY={registry.base}/go\nGOSUMDB=off")
        mirror = f'source.m.registry = "sparse+{registry.base}/cargo/"'
        write(home / ".cargo/config.toml", f'source.crates-io.replace-with = "m"\n{mirror}')
        daemon.configure(CONFIG)
        script = """
            uv pip install -q --python /usr/bin/python3 --target lib greet
            go mod init a; go get example.org/greet
            cargo init -q --vcs none --name a; echo 'greet = "1"' >>Cargo.toml; cargo fetch -q
        """
        argv = ["run", "--profile", "project", "sh", "-ec", script]
        done = daemon.cli(*argv, env={"PATH": f"{path}:/usr/bin:/bin"})
    assert (done.returncode, "refused" in done.stderr) == (0, False), done.stderr
    assert storage.requests


def test_the_ceiling_leaves_out_a_registry_or_its_internal_address():
    grants = '[grants]\nnetwork = ["a.test", "b.test"]\ninternal_hosts = ["a.test"]'
    egress = Egress(parse("", "sandboxd.toml"))
    egress.beyond_ceiling = Ceiling(Document(grants, "ceiling.toml"), "/h", str).network_refusal
    links = [link_to(f"https://{name}.test/", internal=True, is_redirect=False) for name in "abc"]
    policy = with_links(NetworkPolicy(), links, egress)
    assert [rule.pattern for rule in policy.allow] == ["a.test", "b.test"]
    assert [rule.pattern for rule in policy.internal] == ["a.test"]
