"""The network keys of a profile."""

from typing import Annotated

from pydantic import AfterValidator, Field

from sandboxd.config.sections.fields import Settings
from sandboxd.config.sections.secrets import (
    AbsolutePath,
    HostnamePattern,
    SecretSettings,
    VariableName,
)
from sandboxd.parsing.addresses import parse_address
from sandboxd.parsing.hostnames import LOCALHOST, WEB_PORTS, HostnameRule, canonical_hostname
from sandboxd.parsing.request_rules import RequestLimit, RequestRule
from sandboxd.policy.network import NetworkPolicy, listening_ports
from sandboxd.policy.registries import REGISTRIES

# Each is a listener in every sandbox, and they all cross to the daemon in one message.
MAX_PORTS = 64


def _name(text: str) -> str:
    name = canonical_hostname(text.strip())
    if name == LOCALHOST or parse_address(name) is not None:
        raise ValueError(f"{text!r} already stands for an address; only a name can be given one")
    return name


def _address(text: str) -> str:
    address = parse_address(text.strip().removeprefix("[").removesuffix("]"))
    if address is None:
        raise ValueError(f"{text!r} must be an address with no port, such as 127.0.0.1 or ::1")
    return str(address)


def _internal_name(text: str) -> str:
    rule = HostnameRule.parse(text)
    if rule.pattern == "*" or rule.ranges:
        raise ValueError(f"{text!r} is not a name; list an address or a range under `network`")
    return text


def _network_entry(text: str) -> str:
    if text.strip().lower() == REGISTRIES:
        return REGISTRIES
    if text.strip().startswith("@"):
        raise ValueError(f"unknown group {text!r}; the only one is {REGISTRIES!r}")
    HostnameRule.parse(text)
    return text


def _few_ports(hosts: list[str]) -> list[str]:
    if (
        len(listening_ports(HostnameRule.parse(host) for host in hosts if host != REGISTRIES))
        > MAX_PORTS
    ):
        raise ValueError(f"at most {MAX_PORTS} different ports can be allowed")
    return hosts


_Entry = Annotated[str, AfterValidator(_network_entry)]
_Name = Annotated[str, AfterValidator(_name)]
_Hosts = Annotated[str, AfterValidator(lambda text: str(HostnameRule.parse(text)))]
RequestPattern = Annotated[str, AfterValidator(lambda text: str(RequestRule.parse(text)))]


class NetworkSettings(Settings):
    """The network keys of a profile."""

    network: Annotated[list[_Entry], AfterValidator(_few_ports)] = Field(
        [],
        description="What may be reached: a hostname, `*.suffix`, an address, a range, "
        "`localhost`, or `*` for any public one. Each takes `:port`; without one, 80 and 443. "
        "`@registries` is the caller's package registries, for reading.",
    )
    ask_network: bool = Field(
        False, description="Ask the user about a hostname that `network` lacks, and let it wait."
    )
    deny_network: list[HostnamePattern] = Field(
        [], description="What is refused despite `network`. Without `:port`, on every port."
    )
    resolve: dict[_Name, Annotated[str, AfterValidator(_address)]] = Field(
        {}, description="Fixed addresses for names. `network` must still allow the name."
    )
    internal_hosts: list[Annotated[str, AfterValidator(_internal_name)]] = Field(
        [], description="Allowed names that may resolve to a private or loopback address."
    )
    requests: dict[_Hosts, list[RequestPattern]] = Field(
        {}, description="Limits a hostname to some requests, such as `GET /repos/acme/**`."
    )
    secrets: dict[VariableName, SecretSettings] = Field(
        {}, description="Credentials that the tool uses through a placeholder in a variable."
    )
    authorities: list[AbsolutePath] = Field(
        [], description="PEM files of private certificate authorities to trust as well."
    )

    def network_policy(self, max_sent: int | None = None) -> NetworkPolicy:
        return NetworkPolicy(
            allow=tuple(
                HostnameRule.parse(text, WEB_PORTS) for text in self.network if text != REGISTRIES
            ),
            deny=tuple(map(HostnameRule.parse, self.deny_network)),
            resolve=tuple(
                (name, address)
                for name, text in self.resolve.items()
                if (address := parse_address(text)) is not None
            ),
            internal=tuple(map(HostnameRule.parse, self.internal_hosts)),
            requests=tuple(
                RequestLimit(HostnameRule.parse(hosts), tuple(map(RequestRule.parse, rules)))
                for hosts, rules in self.requests.items()
            ),
            secrets=tuple(one.secret(name) for name, one in self.secrets.items()),
            authorities=tuple(self.authorities),
            max_sent=max_sent,
            asks=self.ask_network,
            wants_registries=REGISTRIES in self.network,
        )
