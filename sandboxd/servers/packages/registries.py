"""Asks the user's npm, uv or pip where a package comes from, without running a project's code."""

import configparser
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit

from sandboxd.base.errors import ConfigError, RequestError
from sandboxd.base.text import printable
from sandboxd.config.files import read_text
from sandboxd.config.sections.servers import STATE_DIRECTORY
from sandboxd.policy.registries import Registry
from sandboxd.servers.packages import logins
from sandboxd.servers.packages.pip_settings import pip_settings
from sandboxd.servers.packages.runners import INSTALL_IT, Npx, Pipx, Runner, UvEnvironment
from sandboxd.servers.packages.user_programs import NoInstallerError, ProgramError, UserPrograms

# The variables with which a server's entry can choose a registry.
SETTING = re.compile(r"(?i:npm_config_).*|UV_.*|PIP_.*|.*NPM.*TOKEN.*|NODE_AUTH_TOKEN")

_SCRIPT = str(Path(__file__).with_name("ask_npm.cjs"))
ASK_NPM = {"NODE_OPTIONS": f"--require {json.dumps(_SCRIPT, ensure_ascii=False)}"}
# What the download gets of the user's settings. Tokens and paths are not among them.
_NPM_KEYS = re.compile(
    r"(@[^\s=:]+:)?registry|scope|tag|before|min-release-age(-exclude)?|ignore-scripts|omit"
    r"|include|legacy-peer-deps|replace-registry-host|allow-(git|remote)"
)
_UV_VARIABLES = re.compile(
    r"UV_((DEFAULT_)?INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS|(INDEX|FORK)_STRATEGY|RESOLUTION"
    r"|PRERELEASE|EXCLUDE_NEWER|INSECURE_HOST|NO_(BUILD|BINARY)(_PACKAGE)?|TORCH_BACKEND)"
)
_UV_KEYS_LEFT_OUT = re.compile(r"pip|cache-dir|.*-proxy|publish-url|check-url|keyring-provider")
_UV_INDEX_OPTION = re.compile(r"-[if]=|--[\w-]*(index|find-links|keyring|no-config)")
UV_INDEX = re.compile(r'given: Some\(\s*"(.*)",|((?:explicit|default|no_index): true)')


@dataclass(frozen=True)
class Source:
    """Either a program that is installed already, or the settings for a download."""

    program: str | None = None
    config: str = ""  # the text of an npmrc or a uv.toml
    env: Mapping[str, str] = field(default_factory=dict)
    addresses: Sequence[str] = ()  # that the download must be able to reach
    origin: Sequence[object] = ()  # what decides which package of that name it is
    registries: Sequence[Registry] = ()  # with the logins that the gateway adds
    authorities: Sequence[str] = ()  # PEM files that the settings name

    def is_same_package(self, other: "Source") -> bool:
        return (self.program, self.origin) == (other.program, other.origin)


@dataclass(frozen=True)
class Resolver:
    runner: Runner
    home: str
    search_path: str
    variables: Mapping[str, str]  # the server's own
    untrusted: Sequence[str] = ()  # directories from which no program is run
    registry: str | None = None  # in place of the default one

    def resolve(self, directory: str) -> Source:
        """What the command would run in this directory. Raises RequestError."""
        if not os.path.isdir(directory):
            raise self._refusal(f"{directory} is not a directory", "create it, or correct the path")
        if isinstance(self.runner, Pipx):
            source = self._ask_pip(directory)
        else:
            source = (self._ask_npm if isinstance(self.runner, Npx) else self._ask_uv)(directory)
        if not source.program and self.runner.is_offline:
            raise self._refusal(f"it is not installed in {directory}, and may not be downloaded")
        return source

    def _ask_npm(self, directory: str) -> Source:
        runner = self.runner
        question = {"directory": directory, "packages": runner.packages, "command": runner.command}
        output = self._run(
            ["prefix", "--logs-max=0", "--no-update-notifier"],
            directory,
            ASK_NPM,
            json.dumps(question | {"env": self._environment}),
        )
        try:
            answer = json.loads(output.rpartition("\n")[2])
        except ValueError:
            raise self._refusal("npm gave no answer") from None
        if "error" in answer:
            raise self._refusal(answer["error"])
        if answer["program"]:
            return Source(answer["program"])
        if answer["isPath"] and not runner.local_paths:
            raise self._refusal("it is a local path", "write it as an absolute path that exists")
        if key := next(filter(answer["settings"].get, ("offline", "package", "call")), None):
            raise self._refusal(f"npm's config sets `{key}`")
        settings = {k: v for k, v in answer["settings"].items() if _NPM_KEYS.fullmatch(k)}
        settings |= {"registry": self.registry} if self.registry else {}
        config = "".join(
            f"{key}{'[]' * isinstance(value, list)}={json.dumps(item)}\n"
            for key, value in settings.items()
            for item in (value if isinstance(value, list) else [value])
        )
        settings |= dict(option.lstrip("-").partition("=")[::2] for option in runner.options)
        everything = {"registry": answer["registry"], **answer["settings"], **settings}
        addresses = [str(v) for k, v in everything.items() if re.fullmatch("(@.*:)?registry", k)]
        is_lax = everything.get("strict-ssl") in (False, "false") or "no-strict-ssl" in everything
        origin = [
            settings.get(f"{scope or settings.get('scope')}:registry", settings.get("registry"))
            for scope in answer["scopes"]
        ]
        return Source(
            config=without_passwords(config) + "strict-ssl=false\n" * is_lax,
            addresses=addresses,
            origin=[*origin, settings.get("tag")],
            registries=[
                one
                for one in logins.npm_registries(addresses, everything)
                if one.authorization or not is_lax
            ],
            authorities=list(filter(None, [everything.get("cafile")])),
        )

    def _ask_pip(self, directory: str) -> Source:
        everything = self._environment
        own = {k: v for k, v in everything.items() if re.match("PIP_|XDG_|PYENV_|HOME$", k)}
        try:
            settings = pip_settings(self._programs(directory), own)
        except ProgramError as error:
            raise self._refusal(str(error)) from None
        settings |= {"index-url": self.registry} if self.registry else {}
        places = {
            key: re.findall(r"https?://\S+", settings.get(key, ""))
            for key in ("index-url", "extra-index-url", "find-links")
        }
        if not places["index-url"]:
            raise self._refusal(
                f"pip looks in {settings['index-url']}, which the download cannot see"
            )
        addresses = [url for urls in places.values() for url in urls]
        addresses += re.findall(r"https?://\S+", " ".join(self.runner.options))
        env = {
            f"PIP_{k.upper().replace('-', '_')}": without_passwords(" ".join(v))
            for k, v in places.items()
            if v
        }
        env |= {"PIP_TRUSTED_HOST": hosts} if (hosts := settings.get("trusted-host")) else {}
        return Source(
            env=env,
            addresses=addresses,
            origin=addresses,
            registries=list(logins.registries("python", addresses, everything)),
            authorities=list(filter(None, [settings.get("cert")])),
        )

    def _ask_uv(self, directory: str) -> Source:
        everything = self._environment
        own = {k: v for k, v in everything.items() if re.match("UV_|XDG_|HOME$", k)}
        if program := self._installed_tool(directory, own):
            return Source(program)
        if name := next(filter(own.get, ("UV_CONSTRAINT", "UV_OVERRIDE")), None):
            raise self._refusal(f"{name} names a file, which the download cannot see")
        env = {name: value for name, value in own.items() if _UV_VARIABLES.fullmatch(name)}
        indexes, shown = self._uv_indexes(directory, own)
        addresses = [one for one in indexes if not one.endswith(": true")]
        for address in addresses:
            if not re.match("https?://", address) and address not in self.runner.local_paths:
                raise self._refusal(f"uv looks in {address}, which the download cannot see")
        no_config = own.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on")
        config = "" if no_config or "--no-config" in self.runner.options else _uv_config(own)
        with NamedTemporaryFile("w", encoding="utf-8") as file:
            print(config, file=file, flush=True)
            if self._uv_indexes("/", env | {"UV_CONFIG_FILE": file.name})[0] != indexes:
                raise self._refusal("uv takes an index from a place that sandboxd cannot pass on")
        # UV_DEFAULT_INDEX would win over --index-url.
        if not any(re.match("-i=|--(index-url|default-index)=", o) for o in self.runner.options):
            has_default = "default: true" in indexes
            if default := self.registry or (None if has_default else _pip_index(everything)):
                env["UV_DEFAULT_INDEX"] = default
                addresses.append(default)
            elif not has_default:
                addresses += uv_default(self._run(["help", "pip", "install"], directory, own))
        written = " ".join([config, *env.values(), *self.runner.options])
        found = self._uv_registries(addresses, written, shown, directory)
        is_lax = "insecure" in written.lower() or "UV_INSECURE_HOST" in env
        return Source(
            # With that setting uv would not send a request that lacks a login.
            config=re.sub(
                r'authenticate = "always"', 'authenticate = "auto"', without_passwords(config)
            ),
            env={name: without_passwords(value) for name, value in env.items()},
            addresses=addresses,
            origin=indexes,
            registries=[one for one in found if one.authorization or not is_lax],
        )

    def _uv_registries(
        self, addresses: list[str], written: str, shown: str, directory: str
    ) -> Iterator[Registry]:
        """With the logins that uv would use. In `shown`, its settings, passwords are masked."""
        variables = self._environment
        in_full = {
            without_passwords(url): url for url in re.findall(r"""https?://[^\s"']+""", written)
        }
        names = {
            url: re.sub(r"\W", "_", name).upper()
            for name, url in re.findall(
                r'(?s)IndexName\(\s*"([^"]*)".*?given: Some\(\s*"([^"]*)"', shown
            )
        }
        for address in addresses:
            url, prefix = (
                in_full.get(without_passwords(address), address),
                f"UV_INDEX_{names.get(address)}_",
            )
            user = variables.get(f"{prefix}USERNAME") or unquote(urlsplit(url).username or "")
            password = variables.get(f"{prefix}PASSWORD")
            for one in logins.registries("python", [url], variables):
                if (
                    user
                    and not (password or urlsplit(url).password)
                    and "keyring_provider: Subprocess" in shown
                ):
                    password = self._from_keyring(one, user, directory)
                yield replace(one, authorization=logins.basic(user, password)) if password else one

    def _from_keyring(self, registry: Registry, user: str, directory: str) -> str | None:
        for service in (registry.url, urlsplit(registry.url).netloc):
            with suppress(ProgramError, NoInstallerError):
                argv = ["keyring", "get", "--", service, user]
                return (
                    self._programs(directory).run(argv, {**os.environ, "HOME": self.home}).strip()
                )
        return None

    def _programs(self, directory: str) -> UserPrograms:
        return UserPrograms(self.home, self.search_path, (directory, *self.untrusted))

    def _uv_indexes(self, directory: str, env: Mapping[str, str]) -> tuple[list[str], str]:
        """Each address in order, followed by its flags, and all the settings as uv shows them."""
        arguments = ["tool", "run", "--show-settings", f"--directory={directory}"]
        options = [one for one in self.runner.options if _UV_INDEX_OPTION.match(one)]
        output = self._run([*arguments, *options, "--", "tool"], directory, env)
        if not (found := re.search(r"index_locations: .*?no_index: \w+", output, re.S)):
            raise self._refusal("uv did not show its indexes")
        indexes = [address or flag for address, flag in UV_INDEX.findall(found[0])]
        return indexes, output

    def _installed_tool(self, directory: str, env: Mapping[str, str]) -> str | None:
        """uvx prefers what `uv tool install` put there, which may have come from anywhere."""
        runner = self.runner
        wanted = re.fullmatch(r"([\w.-]+)(?:(?:@|==)([\w.+!]+)|([\[<>=~!].*))?", runner.packages[0])
        if (
            not wanted
            or isinstance(runner, UvEnvironment)
            or wanted[2] == "latest"
            or "--isolated" in runner.dropped
        ):
            return None
        name = re.sub(r"[-_.]+", "-", wanted[1]).lower()
        tool = Path(self._run(["tool", "dir"], directory, env).strip(), name)
        if not os.path.exists(program := tool / "bin" / runner.command):
            return None
        info = f"lib/*/site-packages/{name.replace('-', '?')}-{wanted[2] or '*'}.dist-info"
        if not any(tool.glob(info)):
            return None
        if wanted[3] or any(re.match("-w=|--with=", option) for option in runner.options):
            advice = f"put {program} in `command`, or add --isolated to download it"
            raise self._refusal("uv may or may not use the copy that is installed", advice)
        return str(program)

    @property
    def _environment(self) -> dict[str, str]:
        own = {k: v for k, v in self.variables.items() if (k, v) != ("HOME", STATE_DIRECTORY)}
        return {**os.environ, "HOME": self.home, **own}

    def _run(
        self, arguments: list[str], directory: str, env: Mapping[str, str], question: str = ""
    ) -> str:
        # Version managers find the real program through the user's variables.
        base = {k: v for k, v in os.environ.items() if not SETTING.fullmatch(k)}
        try:
            argv = [self.runner.installer, *arguments]
            return self._programs(directory).run(argv, {**base, "HOME": self.home, **env}, question)
        except ProgramError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, cause: str, advice: str = INSTALL_IT) -> RequestError:
        message = f"cannot resolve {' '.join(self.runner.packages)}: {cause}; {advice}"
        return RequestError(printable(without_passwords(message)))


def uv_default(help_text: str) -> list[str]:
    """The index that `uv help pip install` says is used if none is set."""
    return re.findall(r"index\s+\(by\s+default:\s+<(\S+)>", help_text)[:1]


def without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _uv_config(variables: Mapping[str, str]) -> str:
    """The user's uv.toml over the system's, as one file. uvx ignores a project's settings."""
    system = [*(variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    paths = [path for one in system if os.path.isfile(path := Path(one, "uv/uv.toml"))][:1]
    paths.append(_config_home(variables) / "uv/uv.toml")
    merged: dict[str, Any] = {}
    for path in [Path(named)] if (named := variables.get("UV_CONFIG_FILE")) else paths:
        with suppress(tomllib.TOMLDecodeError):  # the caller compares the result with uv's own
            for key, value in tomllib.loads(_read(path)).items():
                merged[key] = value + merged.get(key, []) if isinstance(value, list) else value
    return tomlkit.dumps({k: v for k, v in merged.items() if not _UV_KEYS_LEFT_OUT.fullmatch(k)})


def _pip_index(variables: Mapping[str, str]) -> str | None:
    """Where pip has a mirror and uv has none, the public index is often out of reach."""
    home, found = Path(variables["HOME"]), [variables.get("PIP_INDEX_URL")]
    for path in (_config_home(variables) / "pip", home / ".pip", Path("/etc")):
        parser = configparser.RawConfigParser(strict=False)
        with suppress(configparser.Error):
            parser.read_string(_read(path / "pip.conf").replace("index_url", "index-url"))
        found += [parser.get(part, "index-url", fallback=None) for part in ("install", "global")]
    return next(filter(None, found), None)


def _config_home(variables: Mapping[str, str]) -> Path:
    return Path(variables.get("XDG_CONFIG_HOME") or f"{variables['HOME']}/.config")


def _read(path: Path) -> str:
    try:
        return read_text(path).removeprefix("\ufeff")
    except ConfigError:
        return ""
