"""A profile's `secrets` table."""

from typing import Annotated, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from sandboxd.config.sections.fields import Settings, matching
from sandboxd.parsing.hostnames import HostnameRule
from sandboxd.policy.secrets import Secret, Source

_SOURCES: tuple[Source, ...] = get_args(Source)


def _absolute_path(path: str) -> str:
    if not path.startswith(("/", "~/")) or "{project}" in path or "\0" in path:
        raise ValueError(f"{path!r} must start with / or ~/, and cannot use {{project}}")
    return path


def _host_rule(text: str) -> str:
    HostnameRule.parse(text)
    return text


VariableName = Annotated[
    str,
    matching("[A-Za-z_][A-Za-z0-9_]*", "{!r} cannot name a variable; use letters, digits and `_`"),
]
AbsolutePath = Annotated[str, AfterValidator(_absolute_path)]
HostnamePattern = Annotated[str, AfterValidator(_host_rule)]


class SecretSettings(Settings):
    file: AbsolutePath | None = Field(None, description="A file that holds the value.")
    env: VariableName | None = Field(None, description="A variable of the daemon's that holds it.")
    command: list[str] | None = Field(
        None, min_length=1, description="A command that prints it. It runs outside any sandbox."
    )
    credential: str | None = Field(
        None, pattern=r"^[\w@][\w.@-]*$", description="A systemd credential that holds it."
    )
    hosts: list[HostnamePattern] = Field(
        [],
        description="Hostnames that it is sent to. With none and no `ask`, the tool gets it.",
    )
    ask: bool = Field(
        False, description="Ask the user when the tool sends the placeholder to any other host."
    )
    plain_http: bool = Field(False, description="Send it to those hostnames without TLS too.")
    prefix: str = Field(
        "",
        pattern="^[A-Za-z0-9_.-]{0,64}$",
        description="How the placeholder starts, for a program that checks a token's form.",
    )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if sum(getattr(self, source) is not None for source in _SOURCES) != 1:
            raise ValueError("a secret needs exactly one of file, env, command and credential")
        if any(HostnameRule.parse(host).pattern == "*" for host in self.hosts):
            raise ValueError("a secret for `*` could be sent to anyone; name its hosts")
        if (self.plain_http or self.prefix) and not (self.hosts or self.ask):
            raise ValueError(
                "`plain_http` and `prefix` apply only to a secret with `hosts` or `ask`"
            )
        return self

    def secret(self, name: str) -> Secret:
        source = next(source for source in _SOURCES if getattr(self, source) is not None)
        reference = tuple(self.command or [getattr(self, source)])
        hosts = tuple(map(HostnameRule.parse, self.hosts))
        return Secret(name, source, reference, hosts, self.plain_http, self.prefix, self.ask)
