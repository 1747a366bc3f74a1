"""The `[proxy]` section."""

from typing import Annotated

from pydantic import AfterValidator, Field

from sandboxd.config.sections.fields import Settings
from sandboxd.config.sections.secrets import HostnamePattern
from sandboxd.policy.proxy import Proxy


def _url(text: str) -> str:
    if text:
        Proxy.parse(text)
    return text


class ProxySettings(Settings):
    url: Annotated[str, AfterValidator(_url)] | None = Field(
        default=None,
        repr=False,
        description="The proxy that carries allowed traffic: `http://USER:PASSWORD@HOST:PORT`. "
        'By default the daemon\'s `https_proxy` and `http_proxy`; `""` for none.',
    )
    bypass: list[HostnamePattern] = Field(
        default=[], description="Hostnames reached directly, besides those in `no_proxy`."
    )
