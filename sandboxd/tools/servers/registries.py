"""Finds where the user's own npm, uv and pip download from. Only addresses are taken."""

import configparser
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandboxd.errors import ConfigError
from sandboxd.store.documents import read_text
from sandboxd.tools.servers.runners import Npx, Runner

_UV_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")


def registries(
    runner: Runner, chosen: str | None, variables: Mapping[str, str], home: str
) -> dict[str, str]:
    """The variables that point the installer there. With none, it uses its own default."""
    variables = {**os.environ, **variables}
    if isinstance(runner, Npx):
        return _npm(variables, Path(home)) | ({"npm_config_registry": chosen} if chosen else {})
    # The one that an option on the command line can override, however that is spelt.
    overridden = any(re.match("-i=|--(index-url|default-index)=", o) for o in runner.options)
    address = chosen or _python(variables, Path(home))
    return {"UV_DEFAULT_INDEX": address} if address and not overridden else {}


def _npm(variables: Mapping[str, str], home: Path) -> dict[str, str]:
    lowered = {name.lower(): value for name, value in variables.items()}
    text = _read(Path(lowered.get("npm_config_userconfig") or home / ".npmrc"))
    lines = re.findall(r"""^\s*((?:@[\w.-]+:)?registry)\s*=\s*["']?(http[^\s"']+)""", text, re.M)
    found = {f"npm_config_{key}": address for key, address in lines}
    if address := lowered.get("npm_config_registry"):
        found["npm_config_registry"] = address
    return found


def _python(variables: Mapping[str, str], home: Path) -> str | None:
    config = Path(variables.get("XDG_CONFIG_HOME") or home / ".config")
    uv_files = (config / "uv/uv.toml", Path("/etc/uv/uv.toml"))
    pip_files = (config / "pip/pip.conf", home / ".pip/pip.conf", Path("/etc/pip.conf"))
    *from_uv, from_pip = map(variables.get, _UV_VARIABLES)
    found = [*from_uv, *map(_in_uv_file, uv_files), from_pip, *map(_in_pip_file, pip_files)]
    return next(filter(None, found), None)


def _in_uv_file(path: Path) -> str | None:
    with suppress(tomllib.TOMLDecodeError):
        settings = tomllib.loads(_read(path))
        for index in indexes if isinstance(indexes := settings.get("index"), list) else ():
            match index:
                case {"default": True, "url": str(address)}:
                    return address
        return str(settings.get("index-url", ""))
    return None


def _in_pip_file(path: Path) -> str | None:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(_read(path).replace("index_url", "index-url"))
    found = (parser.get(section, "index-url", fallback=None) for section in ("install", "global"))
    return next(filter(None, found), None)


def _read(path: Path) -> str:
    try:
        return read_text(path).removeprefix("\ufeff")
    except ConfigError:
        return ""
