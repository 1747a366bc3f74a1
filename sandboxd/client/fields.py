"""The fields of requests as plain values, which need neither gRPC nor protobuf imported."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from sandboxd.base import caller_environment
from sandboxd.base.errors import RequestError
from sandboxd.base.pathnames import literal

Fields = dict[str, Any]
StrPath = str | os.PathLike[str]


def caller(name: str | None, project: StrPath | None, *, is_remote: bool = False) -> Fields:
    if is_remote and project:
        raise RequestError(
            "a remote daemon cannot see a project; drop it, and send files as inputs"
        )
    if is_remote:
        return {"client": name}
    if project := project or os.environ.get("CLAUDE_PROJECT_DIR"):
        project = os.path.abspath(os.path.expanduser(project))
    else:
        # A working directory that cannot be sent fails only the calls that need a project.
        with suppress(OSError, ValueError):
            project = os.getcwdb().decode()
    return {
        "client": name,
        "project": project,
        "search_path": os.fsencode(os.environ.get("PATH", "")).decode(errors="replace"),
        "environment": caller_environment.to_send(os.environ),
    }


def profile(options: Mapping[str, Any]) -> Fields:
    """The profile and what is added to it, as `Command` and `ShellOptions` have them."""
    return {
        "profile": options.get("profile"),
        "read": [*map(_grant, listed("read", options.get("read", ())))],
        "write": [*map(_grant, listed("write", options.get("write", ())))],
        "network": [*listed("network", options.get("network") or ())],
        "publish": [*map(str, listed("publish", options.get("publish", ())))],
        "env": options.get("env"),
    }


def listed(name: str, values: Iterable[Any]) -> Iterable[Any]:
    # A string would be read letter by letter, and "/" is one of a path's letters.
    if isinstance(values, str | bytes | os.PathLike):
        raise RequestError(f"{name} must be a list, such as [{values!r}]")
    return values


def _grant(path: StrPath) -> str:
    """Makes a path absolute and escapes it as in the config. A leading `{project}` stays."""
    text = os.fspath(path)
    if not text or text.startswith("{project}"):
        return text
    return literal(os.path.abspath(os.path.expanduser(text)))


@contextmanager
def as_request_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be sent: {error}") from None
