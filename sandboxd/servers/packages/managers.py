"""Asks pip, uv, npm, cargo, Go and Maven which registries they use. None touches the network."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from sandboxd.policy.registries import Registry
from sandboxd.servers.packages import logins
from sandboxd.servers.packages.pip_settings import pip_settings
from sandboxd.servers.packages.registries import ASK_NPM, UV_INDEX, uv_default, without_passwords
from sandboxd.servers.packages.user_programs import NoInstallerError, ProgramError, UserPrograms

Variables = Mapping[str, str]

_CRATE = """
package = { name = "a", version = "0.0.0" }
lib = { path = "a.rs" }
dependencies = { b = "1" }
workspace = {}
"""
_POM = """<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId>
<version>1</version><packaging>pom</packaging></project>"""

log = logging.getLogger(__name__)


@dataclass
class Found:
    registries: list[Registry] = field(default_factory=list)
    authorities: list[str] = field(default_factory=list)  # PEM files that the settings name


def ask_all(programs: UserPrograms, variables: Variables) -> Found:
    """A manager that is missing or broken adds nothing."""

    def ask(manager: Callable[[UserPrograms, Variables], Found]) -> Found:
        try:
            return manager(programs, variables)
        except NoInstallerError:
            return Found()
        except (ProgramError, ValueError, LookupError, SyntaxError) as error:
            log.warning("@registries: %s: %s", manager.__name__[1:], without_passwords(str(error)))
            return Found()

    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(ask, (_pip, _uv, _npm, _cargo, _go, _maven)))
    return Found(
        list(dict.fromkeys(one for found in answers for one in found.registries)),
        [path for found in answers for path in found.authorities],
    )


def _pip(programs: UserPrograms, variables: Variables) -> Found:
    settings = pip_settings(programs, variables)
    urls = " ".join(
        settings.get(key, "") for key in ("index-url", "extra-index-url", "find-links")
    ).split()
    return Found(list(logins.registries("python", urls, variables)), _some([settings.get("cert")]))


def _uv(programs: UserPrograms, variables: Variables) -> Found:
    urls = []
    for command in (["pip", "install"], ["tool", "run"]):  # `[pip]` applies to only the first
        output = programs.run(["uv", *command, "--show-settings", "a"], variables)
        indexes = re.findall(r"(?s)IndexLocations \{.*?no_index: \w+", output)[0]
        urls += [url for url, _ in UV_INDEX.findall(indexes)]
        if "default: true" not in indexes:
            urls += uv_default(programs.run(["uv", "help", "pip", "install"], variables))
    return Found(list(logins.registries("python", urls, variables)))


def _npm(programs: UserPrograms, variables: Variables) -> Found:
    question = json.dumps({"directory": "/", "env": dict(variables), "packages": []})
    argv = ["npm", "prefix", "--logs-max=0", "--no-update-notifier"]
    answer = json.loads(programs.run(argv, {**variables, **ASK_NPM}, question).rpartition("\n")[2])
    settings = answer["settings"]
    urls = [answer["registry"], *(str(v) for k, v in settings.items() if k.endswith(":registry"))]
    return Found(list(logins.npm_registries(urls, settings)), _some([settings.get("cafile")]))


def _cargo(programs: UserPrograms, variables: Variables) -> Found:
    env = {**variables, "RUSTUP_AUTO_INSTALL": "0"}
    argv = ["cargo", "-Zunstable-options", "config", "get", "--format=json"]
    settings = json.loads(programs.run(argv, env | {"RUSTC_BOOTSTRAP": "1"}))
    sources = settings.get("source", {})
    urls = [one.get("registry", "") for one in sources.values()]
    urls += [one.get("index", "") for one in settings.get("registries", {}).values()]
    urls += [v for k, v in variables.items() if re.fullmatch(r"CARGO_REGISTRIES_\w+_INDEX", k)]
    if not sources.get("crates-io", {}).get("replace-with"):
        # cargo names its default index only when it fetches. A proxy of no known kind stops that.
        with TemporaryDirectory() as directory:
            (manifest := Path(directory, "Cargo.toml")).write_text(_CRATE)
            env |= {
                "CARGO_HOME": directory,
                "CARGO_HTTP_PROXY": "none://none",
                "CARGO_NET_RETRY": "0",
                "CARGO_LOG": "debug",
            }
            said = programs.run(["cargo", "fetch", f"--manifest-path={manifest}"], env, check=False)
        urls += re.findall(r"(https://[\w.-]+/)config\.json", said)
    found = logins.registries("cargo", (url.removeprefix("sparse+") for url in urls), variables)
    return Found(list(found), _some([settings.get("http", {}).get("cainfo")]))


def _go(programs: UserPrograms, variables: Variables) -> Found:
    env = {**variables, "GOTOOLCHAIN": "local", "GOFLAGS": ""}
    settings = json.loads(programs.run(["go", "env", "-json", "GOPROXY", "GOSUMDB"], env))
    places = re.split("[,|]", settings["GOPROXY"])
    places += [words[-1].partition("+")[0] for words in [settings["GOSUMDB"].split()] if words]
    urls = [one if "://" in one else f"https://{one}" for one in places if re.search("[.:]", one)]
    return Found(list(logins.registries("go", urls, variables)))


def _maven(programs: UserPrograms, variables: Variables) -> Found:
    with TemporaryDirectory() as directory:
        (pom := Path(directory, "pom.xml")).write_text(_POM)
        # Maven looks for `.mvn` above the POM, where anybody could have put one.
        Path(directory, ".mvn").mkdir()
        options = f"-XX:TieredStopAtLevel=1 -Duser.home={programs.home}"
        argv = [
            "mvn",
            "-B",
            "-o",
            "-X",
            f"-Dmaven.repo.local={directory}",
            "-f",
            str(pom),
            "validate",
        ]
        output = programs.run(argv, {**variables, "MAVEN_OPTS": options})
    lines = "\n".join(re.findall(r"Repositories \((?:dependencies|plugins)\).*", output))
    urls = [
        url for url, rest in re.findall(r"\((http\S+), ([^)]*)\)", lines) if "blocked" not in rest
    ]
    return Found(list(logins.registries("maven", urls, variables)))


def _some(paths: Iterable[str | None]) -> list[str]:
    return [path for path in paths if path]
