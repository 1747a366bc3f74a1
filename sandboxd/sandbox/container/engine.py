"""A local Docker or Podman engine. Every call blocks, and every failure is a HostError."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import docker
import urllib3

from sandboxd.base.errors import HostError
from sandboxd.config.sections.daemon import DaemonSettings

_TIMEOUT = 60

_log = logging.getLogger(__name__)


def find_socket(settings: DaemonSettings) -> str:
    if named := settings.engine or os.environ.get("DOCKER_HOST"):
        path = named.removeprefix("unix://")
        if not path.startswith("/"):
            raise HostError(
                f"DOCKER_HOST is {named}, but containers need an engine on this machine; "
                "set `engine` under [daemon] to the path of its socket"
            )
        return path
    session = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    usual = [
        f"{directory}/{name}"
        for name in ("docker.sock", "podman/podman.sock")
        for directory in ("/run", session)
    ]
    present = [path for path in usual if os.path.exists(path)]
    return next((path for path in present if os.access(path, os.W_OK)), (present or usual)[0])


class Engine:
    def __init__(self, path: str) -> None:
        self.path = path
        _knock(path)
        with self.explained("say what it is"):
            self.api: Any = docker.APIClient(f"unix://{path}", timeout=_TIMEOUT, max_pool_size=32)
            self.api.trust_env = False  # proxy settings are not for a unix socket
            version, info = self.api.version(), self.api.info()
        self.is_podman = any("Podman" in part["Name"] for part in version.get("Components", ()))
        options = info.get("SecurityOptions") or ()
        self.is_rootless = bool(info.get("Rootless")) or "name=rootless" in options
        self.name = f"{'Podman' if self.is_podman else 'Docker'} {version['Version']}"

    @classmethod
    def connect(cls, settings: DaemonSettings) -> Self:
        return cls(find_socket(settings))

    def close(self) -> None:
        self.api.close()

    def image(self, name: str) -> dict[str, Any] | None:
        with self.explained(f"look up the image {name}"), suppress(docker.errors.NotFound):
            return dict(self.api.inspect_image(name))
        return None

    def create(self, name: str, config: dict[str, Any]) -> None:
        with self.explained("create a container"):
            self.api.create_container_from_config(config, name)

    def start(self, name: str) -> None:
        with self.explained("start a container"):
            self.api.start(name)

    def is_running(self, name: str) -> bool:
        with self.explained("look up a container"), suppress(docker.errors.NotFound):
            return bool(self.api.inspect_container(name)["State"]["Running"])
        return False

    def remove(self, name: str) -> None:
        with self.explained("remove a container"):
            try:
                self.api.remove_container(name, force=True, v=True)
            except docker.errors.APIError as error:
                if error.status_code not in (404, 409):  # gone, or going by itself
                    raise

    def discard(self, name: str) -> None:
        """Removes it if the engine answers. If not, its label leads a later sweep to it."""
        try:
            self.remove(name)
        except HostError as error:
            _log.info("%s", error)

    def labelled(self, label: str) -> list[dict[str, Any]]:
        with self.explained("list containers"):
            return list(self.api.containers(all=True, filters={"label": label}))

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except docker.errors.APIError as error:
            cause = error.explanation or error
            raise HostError(f"the container engine could not {action}: {cause}") from None
        except (docker.errors.DockerException, urllib3.exceptions.HTTPError, OSError) as error:
            _knock(self.path)
            raise HostError(
                f"the container engine at {self.path} failed to {action}: {error}"
            ) from None


def _knock(path: str) -> None:
    """The SDK wraps these errors three deep."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(_TIMEOUT)
            probe.connect(path)
    except PermissionError:
        raise HostError(
            f"this user may not use the container engine at {path}; join the group that owns that "
            "socket and restart sandboxd, or set `engine` under [daemon] to a rootless engine's"
        ) from None
    except OSError as error:
        raise HostError(
            f"no container engine is running at {path} ({error.strerror or error}); start Docker "
            "or Podman's API service, or set `engine` under [daemon] to the path of its socket"
        ) from None
