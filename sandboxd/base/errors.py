"""Errors, sorted by whose fault they are. Each message says what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager


class SandboxdError(Exception):
    """The base of every error that is shown to a person as it is."""


class RequestError(SandboxdError):
    """The caller asked for something malformed or too large."""


class UnknownToolError(RequestError):
    """The caller named a tool that it is not offered."""


class ConfigError(SandboxdError):
    """The config is wrong."""


class DeniedError(SandboxdError):
    """Policy refuses the caller or the call."""


class UnauthenticatedError(DeniedError):
    """The caller's token is missing, wrong or expired."""


class HostError(SandboxdError):
    """This machine could not do its part, such as building a sandbox."""


class BusyError(HostError):
    """The daemon's queue is full. Nothing ran; try again later."""


class UnavailableError(HostError):
    """The daemon cannot be reached, or went away during the call."""


@contextmanager
def os_error_as(kind: type[SandboxdError], what: str) -> Iterator[None]:
    """Turns an OSError in the block into `kind`, with the message "`what`: the cause"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror}") from None


def first_of(error: BaseException) -> BaseException:
    """Unwraps nested exception groups and returns the first exception."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
