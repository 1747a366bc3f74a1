"""The `[export]` section, of a config or of the ceiling."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from sandboxd.config.sections.fields import SettingError, Settings, matching
from sandboxd.config.sections.secrets import AbsolutePath
from sandboxd.parsing.units import Duration
from sandboxd.policy.proxy import Proxy

Signal = Literal["events", "traces", "metrics"]


def _endpoint(text: str) -> str:
    url = urlsplit(text := text.strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError('must be a collector\'s address, such as "https://otel.example.org:4318"')
    if url.username or url.query or url.fragment:
        raise ValueError("takes no login and no query; put a credential in `headers`")
    if url.path.rstrip("/").endswith(("/v1/logs", "/v1/traces", "/v1/metrics")):
        raise ValueError("leave out /v1/logs and the like, which are added for each signal")
    return text.rstrip("/")


def _proxy(text: str) -> str:
    Proxy.parse(text)
    return text


_HeaderName = Annotated[str, matching(r"[A-Za-z0-9_.-]+", "{!r} cannot name a header")]
_HeaderValue = Annotated[str, matching(r"[ -~]*", "must be one line of ASCII")]


class ExportSettings(Settings):
    otlp: Annotated[str, AfterValidator(_endpoint)] | None = Field(
        default=None,
        description="An OpenTelemetry collector's address. It needs the extra `sandboxd[otel]`.",
    )
    protocol: Literal["http/protobuf", "grpc"] = Field(
        default="http/protobuf", description="How the collector is spoken to."
    )
    signals: list[Signal] = Field(
        default=["events", "traces", "metrics"],
        min_length=1,
        description="What the collector gets: `events` (as logs), `traces` and `metrics`.",
    )
    headers: dict[_HeaderName, _HeaderValue] = Field(
        default={}, repr=False, description="Headers of every request, such as `Authorization`."
    )
    authority: AbsolutePath | None = Field(
        default=None, description="A PEM file of the authority that signed the collector's key."
    )
    proxy: Annotated[str, AfterValidator(_proxy)] | None = Field(
        default=None, repr=False, description="A proxy for the collector. By default none is used."
    )
    ocsf: AbsolutePath | None = Field(
        default=None,
        description="A file to which events are appended as OCSF JSON lines. `{user}` stands for "
        "the account's name.",
    )
    arguments: bool = Field(
        default=False, description="Send each call's arguments too, masked as in the record."
    )
    interval: Duration = Field(default=5.0, description="How often new events are sent.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.model_fields_set and not self.is_on:
            raise SettingError((min(self.model_fields_set),), "needs `otlp` or `ocsf` too")
        if not 0.05 <= self.interval <= 3600:
            raise SettingError(("interval",), "must be from 50ms to 1h")
        return self

    @property
    def is_on(self) -> bool:
        return bool(self.otlp or self.ocsf)
