"""Reads an MCP host's entry for a remote server, direct or through `mcp-remote`."""

import base64
import json
import re
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

from sandboxd.admin.importing import tokens
from sandboxd.admin.importing.host_config import Entry, HostConfig, table_at
from sandboxd.admin.importing.launch import Inherited, Launch, Value, Variables
from sandboxd.admin.importing.proposal import Proposal, secret_table
from sandboxd.base.errors import RequestError
from sandboxd.config.files import read_text
from sandboxd.config.sections.servers import OWN_HEADERS
from sandboxd.parsing.addresses import is_internal, parse_address
from sandboxd.parsing.hostnames import LOCALHOST
from sandboxd.parsing.urls import Url

_BRIDGE = re.compile(r"(.*/)?mcp-remote(@[^/]*)?")
_BRIDGE_VARIABLE = r"\$\{(\w+)\}"
_BRIDGE_SWITCHES = ("--allow-http", "--debug", "--silent", "--enable-proxy")
_BRIDGE_IGNORED = ("--host", "--auth-timeout")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.I)
_TRANSPORTS = ("", "http", "streamablehttp", "sse", "remote", "url")


@dataclass
class Remote:
    """The keys of a `[servers]` table, with each credential moved to `secrets`."""

    launch: Launch  # for its project and its notes
    variables: Variables | None = None  # the host's, if it comes from one
    is_bridged: bool = False
    server: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, Value] = field(default_factory=dict)

    def propose(self, home: str, directory: Path) -> Proposal:
        proposal = Proposal(
            dict(self.launch.profile), dict(self.server), notes=list(self.launch.notes)
        )
        for name, value in self.secrets.items():
            table = secret_table(proposal, value, directory / name, home)
            proposal.server.setdefault("secrets", {})[name] = table
        if self.launch.project:
            proposal.server["projects"] = [self.launch.project]
        if _resolves_internally(hostname := Url.parse(self.server["url"]).hostname):
            proposal.profile["internal_hosts"] = [hostname]
            proposal.notes.append(f"{hostname} is at an internal address, which its profile allows")
        return proposal

    def set_url(self, text: str) -> None:
        url = self._filled("URL", text.strip())
        try:
            if (parts := urlsplit(url)).username is not None:
                login = unquote(f"{parts.username}:{parts.password or ''}").encode()
                self.add_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
                url = url.replace(parts.netloc.rpartition("@")[0] + "@", "", 1)
            Url.parse(url)
        except ValueError as error:
            raise RequestError(f"its URL {error}") from None

        def without_token(pair: re.Match[str]) -> str:
            name, value = pair[1], unquote_plus(pair[2])
            is_token = tokens.is_token(name, value) and "{" not in pair[2]
            return f"{name}={self.placeholder(name, value)}" if is_token else pair[0]

        self.server = {
            "url": re.sub(r"(?<=[?&])([^=&#]+)=([^&#]+)", without_token, url)
        } | self.server

    def add_header(self, name: str, text: str, *, is_secret: bool = False) -> None:
        name, count = name.strip(), len(self.secrets)
        if name.lower() in OWN_HEADERS:
            return
        value = self._filled(name, text.strip())
        is_secret = is_secret or name.lower() == "cookie" or tokens.is_token(name, value)
        if value and is_secret and len(self.secrets) == count:
            scheme = found[0] if (found := _SCHEME.match(value)) else ""
            plain = value.removeprefix(scheme).replace("{{", "{").replace("}}", "}")
            value = scheme + self.placeholder(name, plain)
        self.server.setdefault("headers", {})[name] = value

    def add_header_line(self, line: str, *, is_secret: bool = False) -> None:
        name, colon, value = line.partition(":")
        if not colon:
            raise RequestError("a header is written `Name: value`")
        self.add_header(name, value, is_secret=is_secret)

    def add_oauth(self, given: Mapping[str, Any]) -> None:
        """Each host spells the keys in its own way."""
        table = {re.sub("[_-]", "", key).lower(): value for key, value in given.items() if value}
        oauth: dict[str, Any] = {}
        if "clientid" in table:
            oauth["client_id"] = self.plain(table["clientid"])
        if secret := table.get("clientsecret"):
            value = self.variables.value("CLIENT_SECRET", str(secret)) if self.variables else secret
            oauth["client_secret"] = self.placeholder("CLIENT_SECRET", value)[1:-1]
        if scopes := table.get("scopes") or table.get("scope"):
            oauth["scopes"] = scopes.split() if isinstance(scopes, str) else scopes
        if port := table.get("callbackport"):
            oauth["redirect_uri"] = (
                f"http://localhost:{port}{table.get('callbackpath', '/callback')}"
            )
        for ours, theirs in (("redirect_uri", "redirecturi"), ("resource", "resource")):
            if theirs in table:
                oauth[ours] = self.plain(table[theirs])
        if oauth:
            self.server["oauth"] = self.server.get("oauth", {}) | oauth

    def plain(self, value: object) -> str:
        return self.variables.fill(str(value)) if self.variables else str(value)

    def _filled(self, label: str, text: str) -> str:
        """With its variables filled in, or made placeholders if they hold a credential."""
        hosts_own = self.variables.pattern.pattern if self.variables else "(?!)"
        pattern = f"{hosts_own}|{_BRIDGE_VARIABLE}" if self.is_bridged else hosts_own
        pieces, position = [], 0
        for found in re.finditer(pattern, text):
            value: Value = Inherited(found[0][2:-1])
            if self.variables and self.variables.pattern.fullmatch(found[0]):
                value = self.variables.value(label, found[0])
            name = value.variable if isinstance(value, Inherited) else label
            filled = _escaped(value) if isinstance(value, str) else self.placeholder(name, value)
            pieces += [_escaped(text[position : found.start()]), filled]
            position = found.end()
        return "".join([*pieces, _escaped(text[position:])])

    def placeholder(self, label: str, value: Value) -> str:
        name = re.sub(r"[^A-Z0-9]+|^(?=\d)", "_", label.upper())
        while self.secrets.setdefault(name, value) != value:
            name += "_"
        return f"{{{name}}}"


def read_remote(file: HostConfig, entry: Entry, home: str) -> Remote | None:
    """None if the host starts a server of its own. Raises RequestError."""
    table = entry.table
    project = str(entry.project.resolve()) if entry.project else None
    launch = Launch([], project=project)
    remote = Remote(launch, Variables(file, launch, home))
    if entry.url is None:
        arguments = table["args"] if isinstance(table.get("args"), list) else []
        words = [str(word) for word in (table.get("command"), *arguments)]
        with suppress(ValueError):  # Cursor takes a whole command line
            words = words if arguments else shlex.split(words[0])
        return remote if read_bridge(remote, words, table_at(table, ("env",))) else None
    kind = re.sub("[_-]", "", str(table.get("type") or table.get("transport") or "")).lower()
    if kind not in _TRANSPORTS:
        raise RequestError(f"its transport is {kind!r}, and sandboxd speaks only HTTP and SSE")
    for key in ("headersHelper", "http_headers_helper", "authProviderType"):
        if table.get(key) not in (None, "dynamic_discovery"):
            raise RequestError(f"it uses `{key}`; add it by hand, with a secret's `command`")
    remote.set_url(entry.url)
    if kind == "sse":
        remote.server["transport"] = "sse"
    for key in ("headers", "http_headers"):
        for name, value in table_at(table, (key,)).items():
            remote.add_header(name, str(value))
    inherited = {name: ("", one) for name, one in table_at(table, ("env_http_headers",)).items()}
    if variable := table.get("bearer_token_env_var"):
        inherited["Authorization"] = "Bearer ", variable
    for name, (scheme, variable) in inherited.items():
        placeholder = remote.placeholder(str(variable), Inherited(str(variable)))
        remote.server.setdefault("headers", {})[name] = scheme + placeholder
    if token := table.get("bearer_token"):
        remote.add_header("Authorization", f"Bearer {token}")
    codex = {"scopes": table.get("scopes"), "resource": table.get("oauth_resource")}
    remote.add_oauth(codex | table_at(table, ("oauth",)) | table_at(table, ("auth",)))
    return remote


def read_bridge(remote: Remote, command: Sequence[str], env: Mapping[str, Any]) -> bool:
    """Fills in `remote` if the command runs `mcp-remote`. Raises RequestError."""
    starts = [at for at, word in enumerate(command) if _BRIDGE.fullmatch(word)]
    if not starts or Path(command[0]).name in ("docker", "podman"):
        return False
    remote.is_bridged = True
    words, plain = iter(command[starts[-1] + 1 :]), []

    def expanded(text: str) -> str:
        return re.sub(_BRIDGE_VARIABLE, lambda found: str(env.get(found[1], found[0])), text)

    for word in words:
        if not word.startswith("-"):
            plain.append(word)
        elif word not in _BRIDGE_SWITCHES:
            value = next(words, "")
            if word == "--header":
                is_secret = any(map(tokens.names_a_token, re.findall(_BRIDGE_VARIABLE, value)))
                remote.add_header_line(expanded(value), is_secret=is_secret)
            elif word == "--transport":
                remote.server |= {"transport": value[:-5]} if value.endswith("-only") else {}
            elif word == "--resource":
                remote.add_oauth({"resource": value})
            elif word in ("--static-oauth-client-info", "--static-oauth-client-metadata"):
                remote.add_oauth(_json_option(word, expanded(value)))
            elif word not in _BRIDGE_IGNORED:
                raise RequestError(f"sandboxd has nothing like mcp-remote's {word[:40]}")
    if not plain:
        raise RequestError("it runs mcp-remote without a URL")
    remote.set_url(expanded(plain[0]))
    if plain[1:] and "client_id" in remote.server.get("oauth", {}):
        remote.add_oauth({"callbackPort": plain[1], "callbackPath": "/oauth/callback"})
    if "NODE_EXTRA_CA_CERTS" in env:
        remote.launch.profile["authorities"] = [remote.plain(env["NODE_EXTRA_CA_CERTS"])]
    return True


def _json_option(option: str, text: str) -> dict[str, Any]:
    source = read_text(Path(text[1:]).expanduser()) if text.startswith("@") else text
    try:
        return table_at(json.loads(source.removeprefix("\ufeff")), ())
    except ValueError:
        raise RequestError(f"the value of {option} is not JSON") from None


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _resolves_internally(hostname: str) -> bool:
    if hostname == LOCALHOST or parse_address(hostname):
        return False
    try:
        answers = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    addresses = [parse_address(str(found[0])) for *_, found in answers]
    return all(address and is_internal(address) for address in addresses)
