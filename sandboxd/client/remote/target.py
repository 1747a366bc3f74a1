"""Where a remote daemon is, and the credentials for it: from arguments, or else variables."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from sandboxd.base.errors import ConfigError, os_error_as
from sandboxd.client.fields import StrPath

_DEFAULT_PORT = 7443
_MAX_FILE_BYTES = 4 << 20


class RemoteOptions(TypedDict, total=False):
    """Each that is left out comes from its variable, such as SANDBOXD_ADDRESS."""

    address: str | None
    token: str | None
    token_file: StrPath | None
    ca: StrPath | None
    certificate: StrPath | None
    key: StrPath | None
    server_name: str | None


def setting(name: str) -> str:
    """How a message names one of the options."""
    flag = "" if name == "token" else f" (or --{name.replace('_', '-')})"
    return f"SANDBOXD_{name.upper()}{flag}"


def check_names(options: RemoteOptions) -> RemoteOptions:
    if unknown := options.keys() - RemoteOptions.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    return options


class Target(NamedTuple):
    address: str
    token: str
    token_file: str
    ca: str
    certificate: str
    key: str
    server_name: str

    def __repr__(self) -> str:
        return f"Target({self.address!r})"  # without the token

    @classmethod
    def find(cls, options: Mapping[str, Any]) -> "Target | None":
        """None for the daemon of this machine, which an empty address also stands for."""
        given = {name: options[name] for name in cls._fields if options.get(name) is not None}
        if not (address := given.get("address", os.environ.get("SANDBOXD_ADDRESS", "")).strip()):
            if given and "address" not in given:
                raise ConfigError(
                    f"`{min(given)}` is for a remote daemon; set {setting('address')}"
                )
            return None
        if "token" in given or "token_file" in given:
            given = {"token": "", "token_file": ""} | given
        found = {
            name: os.fspath(given.get(name, os.environ.get(f"SANDBOXD_{name.upper()}", "")))
            for name in cls._fields
        }
        for name in ("token_file", "ca", "certificate", "key"):  # the caller may change directory
            found[name] = found[name] and os.path.abspath(os.path.expanduser(found[name]))
        if found["token"] and found["token_file"]:
            raise ConfigError("both a token and a token file are set; keep one")
        if found["key"] and not found["certificate"]:
            raise ConfigError(f"a key is of no use without {setting('certificate')}")
        return cls(**found | {"address": address})

    @property
    def secrets(self) -> list[str]:
        """The files with which anyone could pass for this caller."""
        return [path for path in (self.token_file, self.key or self.certificate) if path]

    def grpc_target(self) -> str:
        address = re.sub(r"^(https|grpcs)://", "", self.address).removesuffix("/")
        if re.fullmatch(r"(dns:(//[^/]*/)?|ipv[46]:)[^/\s]+", address):
            return address
        parts = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(?::([0-9]{1,5}))?", address, re.ASCII)
        if not parts or not 0 < int(parts[2] or _DEFAULT_PORT) < 65536:
            raise ConfigError(
                f"{self.address!r} is not the address of a daemon; write HOST:PORT, such as "
                "sandboxd.example.org:7443. TLS is always used"
            )
        return f"dns:///{parts[1]}:{parts[2] or _DEFAULT_PORT}"

    def bearer(self) -> str:
        """A file is read for each call, so that it can be rotated. Its first token counts."""
        token = self.token.strip()
        if self.token_file:
            lines = map(str.strip, self.read("token_file").splitlines())
            if not (token := next((one for one in lines if one and one[0] != "#"), "")):
                raise ConfigError(f"{setting('token_file')}: {self.token_file} holds no token")
        if not re.fullmatch(r"[ -~]{0,16384}", token):
            raise ConfigError("a token is one line of at most 16,384 ASCII characters")
        return token

    def read(self, name: str) -> str:
        path = getattr(self, name)
        unreadable = os_error_as(ConfigError, f"{setting(name)}: cannot read {path}")
        with unreadable, open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        # Windows PowerShell's `>` writes UTF-16.
        is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
