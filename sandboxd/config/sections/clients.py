"""The `[clients.NAME]` and `[trust]` sections."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

from sandboxd.config.sections.fields import Settings, Text, matching, name_of
from sandboxd.config.sections.rules import Pattern, Rule
from sandboxd.config.sections.secrets import AbsolutePath
from sandboxd.parsing.units import Duration, format_duration, parse_duration

# The client of callers that give no name.
DEFAULT = "default"
_MAX_RATE = 1_000_000


@dataclass(frozen=True)
class Rate:
    calls: int
    seconds: float

    @classmethod
    def parse(cls, value: object) -> "Rate":
        form = r"(\d{1,9})\s*+(?:calls?)?\s*(?:/|per\b)\s*+([\d.]?)(.+)"
        parts = isinstance(value, str) and re.fullmatch(form, value.strip(), re.IGNORECASE)
        if not parts:
            raise ValueError('write calls per time, such as "120/min" or "5/10s"')
        if not 1 <= int(parts[1]) <= _MAX_RATE:
            raise ValueError(f"the number of calls must be from 1 to {_MAX_RATE}")
        return cls(int(parts[1]), parse_duration((parts[2] or "1") + parts[3]))

    def __str__(self) -> str:
        return f"{self.calls}/{format_duration(self.seconds)}"


def _check_url(text: str) -> str:
    url = urlsplit(text)
    local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
    if not (local or (url.scheme == "https" and url.hostname)) or re.search(r'[^!-~]|["#\\]', text):
        raise ValueError(f"{text!r} must be an https:// address, or http:// on localhost")
    return text


def _check_keys(text: str) -> str:
    return text if text.startswith(("/", "~/")) else _check_url(text)


ClientName = Annotated[str, name_of("client")]
_SCOPES = matching(r"(?= *\S)[ !#-\[\]-~]+", "write one or more scopes, with spaces between them")
_Url = Annotated[str, AfterValidator(_check_url)]
_Rate = Annotated[
    Rate, PlainValidator(Rate.parse), WithJsonSchema({"type": "string", "x-kind": "rate"})
]


class ClientSettings(Settings):
    allow: list[Pattern] = Field(
        default=[],
        description="What the client sees and may call: names and patterns of tools, prompts and "
        "resources, `server:NAME`, `@read_only` or `@destructive`.",
    )
    ask: list[Rule] = Field(
        default=[],
        description="What needs a person's approval. A name in full need not be in `allow` too.",
    )
    deny: list[Rule] = Field(default=[], description="What is refused, whatever else is said.")
    rate: _Rate | None = Field(default=None, description="The most calls, such as `120/min`.")
    run: bool | None = Field(
        default=None,
        description="Whether it may run any command under any profile, as `sandboxd run` does. "
        "Unless this is set, only a caller without a name may.",
    )
    profiles: list[str] = Field(
        default=[],
        description="The profiles under which it may run any command or function over TCP, where "
        "`run = true` gives it none.",
    )
    token_file: AbsolutePath | None = Field(
        default=None,
        description="A file of bearer tokens for this client, one a line, each of at least 16 "
        "characters. A change to it holds at once.",
    )
    certificate_names: list[str] = Field(
        default=[],
        description="Over TCP, a certificate from `listen.client_ca` with one of these as its "
        "common name or an alternative name is this client.",
    )
    approve_in: Literal["host", "terminal"] = Field(
        default="host",
        description="`host` asks through the MCP host where it can. `terminal` takes only "
        "`sandboxd approve` for an answer.",
    )
    approved: dict[str, str] = Field(
        default={},
        description="Tools that `@destructive` under `ask` no longer asks about, each with a "
        'digest of its definition. The answer "always" writes these.',
    )
    subjects: list[str] = Field(
        default=[], description="The OAuth identities that are this client. See `trust.oauth`."
    )


class OAuthSettings(Settings):
    issuer: _Url = Field(description="The authorisation server, exactly as in a token's `iss`.")
    audience: _Url = Field(description="The address of `mcp --http`, as in a token's `aud`.")
    keys: Annotated[Text, AfterValidator(_check_keys)] = Field(
        description="The issuer's public keys: the address or the path of a JWK Set."
    )
    scope: Annotated[str, _SCOPES] = Field(
        default="sandboxd", description="The scopes that a token must have, separated by spaces."
    )
    claim: str = Field(
        default="sub", description="The claim that is looked up in the clients' `subjects`."
    )


class TrustSettings(Settings):
    combination: Literal["ask_per_host", "flag", "ask", "deny", "off"] = Field(
        default="ask_per_host",
        description="What happens to a call that can send data out, once its MCP host has had "
        "private data. `ask_per_host` asks once for each hostname that only a wildcard allows.",
    )
    approval_expires: Duration = Field(
        default=600.0, description="How long a request waits for its answer, and an answer for use."
    )
    approval_wait: Duration = Field(
        default=15.0,
        description="How long a connection waits for `sandboxd approve` if its MCP host cannot "
        "ask. While `sandboxd watch` runs, it waits until the request expires.",
    )
    unpinned: list[str] = Field(
        default=[], description="Servers whose tools may change without being withheld."
    )
    oauth: OAuthSettings | None = Field(
        default=None, description="Accept this issuer's JWTs as bearer tokens."
    )
