"""A remote server's `oauth` table."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from sandboxd.config.sections.fields import WORDS, SettingError, Settings, Text, matching
from sandboxd.parsing.urls import Url

SCOPE = r"[!#-\[\]-~]{1,256}"  # RFC 6749, section 3.3


def check_url(text: str) -> str:
    Url.parse(text)
    return text.strip()


def _redirect_uri(text: str) -> str:
    if (
        Url.parse(text).hostname not in ("127.0.0.1", "localhost")
        or urlsplit(text).scheme != "http"
    ):
        raise ValueError("must be on this machine, as in http://127.0.0.1:8976/callback")
    return text.strip()


_Url = Annotated[str, AfterValidator(check_url)]
_Scope = Annotated[str, matching(SCOPE, "{!r} is not a scope; write each as an entry of its own")]
_DOCUMENT = matching(r"https://[^/\s]+/\S+", "must be an https:// address with a path")
_NEEDS = {
    "client_credentials": ("client_id",),
    "token_exchange": ("client_id", "idp_token_url", "idp_client_id", "id_token"),
}


class OAuthSettings(Settings):
    """Most servers need none of these: `sandboxd login` discovers the rest."""

    scopes: Annotated[list[_Scope], WORDS] | None = Field(
        default=None, description="The scopes to ask for. By default those that the server names."
    )
    client_id: Text | None = Field(
        default=None, description="A client that you registered. By default sandboxd registers one."
    )
    client_secret: str | None = Field(
        default=None, description="The entry of `secrets` that holds that client's secret."
    )
    private_key: str | None = Field(
        default=None,
        description="The entry of `secrets` that holds that client's PEM key (`private_key_jwt`).",
    )
    client_metadata_url: Annotated[str, _DOCUMENT] | None = Field(
        default=None, description="Your client ID metadata document, for servers that take one."
    )
    redirect_uri: Annotated[str, AfterValidator(_redirect_uri)] | None = Field(
        default=None,
        description="The loopback address that the client is registered with. By default "
        "`http://127.0.0.1:PORT/callback`, on a free port.",
    )
    issuer: _Url | None = Field(
        default=None,
        description="The authorisation server. By default the first that the server names.",
    )
    resource: _Url | None = Field(
        default=None, description="The resource indicator, if it is not the server's `url`."
    )
    parameters: dict[str, Text] = Field(
        default={}, description="More parameters for the authorisation page, such as `audience`."
    )
    assume_pkce: bool = Field(
        default=False,
        description="Go on if the authorisation server does not say that it supports PKCE.",
    )
    grant: Literal["authorization_code", "client_credentials", "token_exchange"] = Field(
        default="authorization_code",
        description="How tokens are got. The last two need no login: `token_exchange` is MCP's "
        "enterprise-managed authorisation.",
    )
    idp_token_url: _Url | None = Field(
        default=None, description="For `token_exchange`: your identity provider's token endpoint."
    )
    idp_client_id: Text | None = Field(
        default=None, description="For `token_exchange`: the client at that identity provider."
    )
    id_token: str | None = Field(
        default=None,
        description="For `token_exchange`: the entry of `secrets` that holds your ID token.",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in _NEEDS.get(self.grant, ()):
            if not getattr(self, key):
                raise SettingError(("grant",), f"needs `{key}` too")
        for key in ("client_secret", "private_key"):
            if getattr(self, key) and not self.client_id:
                raise SettingError((key,), "needs `client_id` too")
        return self

    def secret_references(self) -> Iterator[tuple[str, str]]:
        """Each key that names a secret, with that name."""
        for key in ("client_secret", "private_key", "id_token"):
            if name := getattr(self, key):
                yield key, name
