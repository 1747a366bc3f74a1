"""Real builds, outside and inside: the same output and the same tree, from the user's caches."""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.projects import registries
from tests.support import need
from tests.support.toolbox import tool

pytestmark = [pytest.mark.also_root, pytest.mark.slow]


class Build(NamedTuple):
    programs: tuple[str, ...]
    home: dict[str, str]  # `URL` stands for the registry's
    project: dict[str, str]
    download: str  # run outside, while there is a registry
    script: str
    varies: str = "$^"  # files that differ between any two runs, since they hold a time


NPMRC = {".npmrc": "registry=URL/npm/\nfund=false\naudit=false\nupdate-notifier=false\n"}
PACKAGE = {"package.json": '{"name": "shop", "scripts": {"start": "node -r greet -e 0"}}'}
PLUGIN = "<plugin><artifactId>{}</artifactId><version>{}</version></plugin>"
BUILDS = {
    "make": Build(
        ("make", "cc"),
        {},
        {
            "Makefile": "all: shop\n\t./shop\n",
            "shop.c": "#include <stdio.h>\nint main() { puts(TEXT); }",
        },
        "true",
        "make",
    ),
    "pip": Build(
        (),
        {".config/pip/pip.conf": "[global]\nno-index = true\nfind-links = ~/wheels\n"},
        {},
        "/usr/bin/python3 -m venv .venv",
        ".venv/bin/pip install --no-compile greet; .venv/bin/python -Bm greet",
    ),
    "uv": Build(
        ("uv",),
        {".config/uv/uv.toml": 'index-url = "URL/simple"\n'},
        {"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\ndependencies = ["greet"]\n'},
        "uv sync; rm -r .venv",
        "uv sync -q --offline; uv run --offline python -Bm greet; uv cache dir",
    ),
    "npm": Build(
        ("node", "npm"),
        NPMRC,
        PACKAGE,
        "npm install greet; rm -r node_modules",
        "npm ci --offline --silent; npm start; npm config get cache",
    ),
    "pnpm": Build(
        ("pnpm",),
        NPMRC,
        PACKAGE,
        "pnpm add greet; rm -r node_modules",
        "pnpm install --offline --silent; pnpm start; pnpm store path",
        r".*/\.(modules\.yaml|pnpm-workspace-state.*)",
    ),
    "cargo": Build(
        ("cargo", "cc"),
        {".cargo/config.toml": '[registries.own]\nindex = "sparse+URL/cargo/"\n'},
        {
            "Cargo.toml": '[package]\nname = "shop"\nedition = "2021"\n[dependencies]\n'
            'greet = { version = "1", registry = "own" }\n',
            "src/main.rs": 'fn main() { println!("{}", greet::TEXT) }',
        },
        "cargo fetch",
        "cargo run -q --release --offline",
        r"target/\.rustc_info\.json",
    ),
    "go": Build(
        ("go",),
        {".config/go/env": "GOPROXY=URL/go\nGOSUMDB=off\nGOFLAGS=-modcacherw\n"},
        {
            "go.mod": "module shop\ngo 1.21\n",
            "main.go": 'package main\nimport "example.org/greet"\n'
            "func main() { println(greet.Text) }",
        },
        "go mod tidy",
        "GOPROXY=off go build; ./shop; go env GOMODCACHE GOCACHE GOFLAGS",
    ),
    "maven": Build(
        ("mvn",),
        {
            ".m2/settings.xml": "<settings><mirrors><mirror><id>own</id><url>URL/maven</url>"
            "<mirrorOf>*</mirrorOf></mirror></mirrors></settings>"
        },
        {
            "pom.xml": "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId>"
            "<artifactId>shop</artifactId><version>1</version><properties>"
            "<maven.compiler.release>17</maven.compiler.release></properties>"
            "<build><plugins>PLUGINS</plugins></build></project>",
            "src/main/java/Shop.java": "class Shop { public static void main(String[] words) "
            '{ System.out.println("hello"); } }',
        },
        "mvn -q -B compile; rm -r target",
        "mvn -q -B --offline compile; java -cp target/classes Shop",
    ),
}


def prepare(user, build, registry):
    for program in build.programs:
        is_systems = program in ("make", "cc", "mvn")
        user.put_on_path(Path(need(program) if is_systems else tool(program)).parent)
    plugins = registries.DEBIANS_MAVEN_REPOSITORY.glob("org/apache/maven/plugins/*/*/*.jar")
    versions = "".join(PLUGIN.format(*jar.parts[-3:-1]) for jar in plugins)
    user.write({name: text.replace("URL", registry.base) for name, text in build.home.items()})
    user.write(
        {n: text.replace("PLUGINS", versions) for n, text in build.project.items()}, user.project
    )
    user.write({"wheels/index.html": ""})
    (user.home / "wheels" / registries.WHEEL).write_bytes(registries.wheel())
    # Java takes the home directory from passwd, which outside has the real user's.
    user.env |= {"CFLAGS": """'-DTEXT="hello"'""", "MAVEN_OPTS": f"-Duser.home={user.home}"}
    user.outside(build.download)


def tree(root, varies="$^"):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        is_fixed = path.is_file() and not re.fullmatch(varies, str(path.relative_to(root)))
        return path.stat().st_mode, is_fixed and hash(path.read_bytes())

    return {str(path.relative_to(root)): content(path) for path in root.rglob("*")}


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_is_the_same_inside(user, name, tmp_path):
    build = BUILDS[name]
    with registries.Registry() as registry:
        prepare(user, build, registry)
    script = f"exec 2>&1; {build.script}"
    shutil.copytree(user.project, tmp_path / "start", symlinks=True)
    home = {k: v for k, v in tree(user.home).items() if not k.startswith("src/")}

    inside = user.inside(script), tree(user.project, build.varies)
    assert {k: v for k, v in tree(user.home).items() if not k.startswith("src/")} == home
    shutil.rmtree(user.project)
    shutil.copytree(tmp_path / "start", user.project, symlinks=True)
    outside = user.outside(script), tree(user.project, build.varies)

    assert "hello" in outside[0]
    assert inside[0] == outside[0]
    assert inside[1] == outside[1]


@pytest.mark.parametrize("name", ["uv", "npm", "pnpm", "cargo", "go", "maven"])
def test_an_offline_build_names_the_cache_that_its_back_end_cannot_show(user, name):
    with registries.Registry() as registry:
        prepare(user, BUILDS[name], registry)
    user.daemon.configure('[profiles.bare]\nextends = "project"\nbackend = "landlock"')
    script = BUILDS[name].script.replace(" --silent", "")
    assert "the landlock back end has no overlays" in user.attempt(script, profile="bare").stderr
    assert "hello" in user.inside(f"exec 2>&1; {script}")


@pytest.mark.parametrize("first", ["outside", "inside"])
def test_pnpm_goes_on_where_the_other_side_stopped(user, first):
    with registries.Registry() as registry:
        prepare(user, BUILDS["pnpm"]._replace(download="true"), registry)
        network = ("--network", f"127.0.0.1:{registry.port}")
        sides = [user.outside, lambda script: user.inside(script, *network)]
        one, other = sides if first == "outside" else sides[::-1]
        one("pnpm add greet")
        other("pnpm add second")
        one("pnpm add third")
    assert user.same("node -r greet -r second -r third -e 0") == "hello\n" * 3
    user.inside("rm -r node_modules; pnpm install --offline")
