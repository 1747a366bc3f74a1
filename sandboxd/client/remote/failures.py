"""Turns what gRPC says of a failed remote call into its cause and a fix."""

import re
from collections.abc import Sequence

import grpc

from sandboxd.base.errors import HostError, SandboxdError, UnauthenticatedError, UnavailableError
from sandboxd.base.text import printable, shorten
from sandboxd.client.connector import UnreachableError
from sandboxd.client.remote.target import Target, setting
from sandboxd.rpc.convert import TOO_OLD, error_of

_CLIENT_CERTIFICATE = (
    f"If its [listen] has `client_ca`, set {setting('certificate')} and {setting('key')} to a "
    "certificate from that authority"
)
# Trying again would not help with these.
_LASTING = {
    "certificate has expired|not yet valid": "its certificate has expired or is not yet valid; "
    "renew the daemon's listen.certificate, or correct this machine's clock",
    "Hostname Verification|not in peer certificate": "its certificate is for another name; use a "
    f"name that it has in the address, or set {setting('server_name')} to one",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is from an authority that is not trusted here; "
    f"set {setting('ca')} to the PEM file of the one that signed it",
    "WRONG_VERSION_NUMBER|ALPN|NO_APPLICATION_PROTOCOL": "what listens there does not speak gRPC "
    "over TLS; use the port of the daemon's listen.address",
    "ALERT_": f"it refused the TLS handshake. {_CLIENT_CERTIFICATE}",
}
# The most telling come first.
_PASSING = {
    "Socket closed|reset by peer|Broken pipe|End of TCP|EOF": "it closed the connection. "
    f"{_CLIENT_CERTIFICATE}. Or it has reached listen.max_connections",
    "Connection refused|ConnectEx": "nothing listens there; check the address, that the daemon "
    "runs, and that its config has [listen]",
    "resolving|DNS|lookup": "its name is not found; check the address, and this machine's DNS. "
    "On Kubernetes, the name exists only while a pod is ready",
    "": "it does not answer; check the address, and any firewall or network policy on the way",
}


def is_lasting(said: str) -> bool:
    return any(re.search(pattern, said) for pattern in _LASTING)


def is_reset(status: grpc.StatusCode, said: str) -> bool:
    """A stopping server can end a stream without a status."""
    return status in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN) and "tream" in said


def unreachable(target: Target, refusal: str, errors: Sequence[str]) -> UnreachableError:
    """gRPC names one address's error for each attempt, so all attempts count."""
    cause = refusal or next(
        f"{advice} (gRPC: {shorten(said.rpartition('last error: ')[2], 300)})"
        for pattern, advice in (_LASTING | _PASSING).items()
        for said in reversed(errors)
        if re.search(pattern, said)
    )
    return UnreachableError(f"nothing was run: cannot use the daemon at {target.address}: {cause}")


def lost(target: Target, daemon: str, said: str) -> UnavailableError:
    return UnavailableError(
        f"the daemon went away during the call ({printable(daemon)} at {target.address}: {said}). "
        "The call may have begun, so it was not repeated; check its effects before you do"
    )


def of_status(target: Target, status: grpc.StatusCode, said: str) -> SandboxdError:
    if status is grpc.StatusCode.UNAUTHENTICATED:
        return UnauthenticatedError(
            f"the daemon at {target.address} does not know this caller: {said}; set "
            f"{setting('token')} or {setting('token_file')} to a token from a client's "
            "`token_file` in the daemon's config, or from `sandboxd tokens create` there"
        )
    if status is grpc.StatusCode.UNIMPLEMENTED:
        return HostError(f"the gRPC server at {target.address} is not sandboxd; check the address")
    if said == TOO_OLD:
        said = f"the daemon at {target.address} is too old for this request; upgrade it"
    return error_of(status, said)
