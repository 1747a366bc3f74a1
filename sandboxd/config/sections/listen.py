"""The `[listen]` section."""

from typing import Annotated

from pydantic import AfterValidator, Field

from sandboxd.config.sections.fields import WHOLE, Settings
from sandboxd.config.sections.secrets import AbsolutePath
from sandboxd.parsing.hostnames import split_port


def _check_address(text: str) -> str:
    hostname, port = split_port(text.strip())
    if not hostname or port is None or hostname.startswith(("unix", "vsock")):
        raise ValueError(
            f'{text!r} is not HOST:PORT; write "0.0.0.0:7443" for every interface, or '
            '"127.0.0.1:7443" for this machine alone'
        )
    return text.strip()


_Address = Annotated[str, AfterValidator(_check_address)]


class ListenSettings(Settings):
    address: _Address = Field(description="Where to listen for gRPC over TLS, as `0.0.0.0:7443`.")
    certificate: AbsolutePath = Field(
        description="A PEM file with the daemon's certificate, and then any intermediate ones."
    )
    key: AbsolutePath = Field(description="A PEM file with its private key, not encrypted.")
    client_ca: AbsolutePath | None = Field(
        default=None,
        description="A PEM file of authorities. Every caller then needs a certificate from one.",
    )
    probes: _Address | None = Field(
        default=None, description="Where to answer `/livez` and `/readyz` over plain HTTP."
    )
    only_daemon: bool = Field(
        default=False,
        description="No other daemon answers at the callers' address, and this one's state "
        "outlasts a restart. Idempotency keys are refused over TCP without it.",
    )
    search_path: list[AbsolutePath] = Field(
        default=[],
        description="Directories of programs for remote callers, ahead of the system's.",
    )
    max_connections: Annotated[int, Field(ge=1, le=65536), WHOLE] = Field(
        default=1024, description="How many TCP connections are open at once. More are closed."
    )
