"""One running container, and the requests that its init answers (see launcher/src/container.c)."""

import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.base.errors import HostError, RequestError
from sandboxd.launcher import linux, protocol
from sandboxd.sandbox.container.engine import Engine
from sandboxd.sandbox.container.mounts import Bind
from sandboxd.sandbox.container.owner import LABEL, Owner

# In /dev, which the runtime makes afresh, so that no image can put a link in the way.
_INIT, _SOCKET = "/dev/.sandboxd-init", "/dev/.sandboxd-socket"
_PATIENCE = 60


@dataclass(frozen=True)
class Container:
    name: str
    control: socket.socket
    root: int
    host_uid: int

    def open(self, path: str, closer: ExitStack | None = None, flags: int = os.O_PATH) -> int:
        """As the container sees it: an image's links cannot lead out to the machine."""
        resolve = linux.RESOLVE_IN_ROOT | linux.RESOLVE_NO_MAGICLINKS
        try:
            fd = linux.openat2(self.root, path, flags, resolve)
        except BlockingIOError:  # a rename somewhere on the machine raced with a `..`
            return self.open(path, closer, flags)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        if closer:
            closer.callback(os.close, fd)
        return fd

    def read(self, path: str) -> bytes:
        with open(self.open(path, flags=os.O_RDONLY), "rb") as file:
            return file.read()

    def ask(self, request: bytes, fds: Sequence[int] = ()) -> list[int]:
        """Returns the descriptors of the answer."""
        protocol.send(self.control, request, fds)
        return _answer(self.control)

    def dismiss(self) -> None:
        """Waits until its init has exited, which is long before the engine knows."""
        self.control.shutdown(socket.SHUT_WR)
        self.control.recv(1)


@dataclass(frozen=True)
class ContainerFactory:
    """What the containers of one sandbox share."""

    owner: Owner
    directory: Path
    init: Path
    image_id: str
    config: Mapping[str, Any]  # the image's
    afterwards: ExitStack  # unwound with the sandbox

    @contextmanager
    def run(
        self, role: str, user: str, settings: Mapping[str, Any], binds: Sequence[Bind] = ()
    ) -> Iterator[Container]:
        """On leaving, its init exits. `settings` add to those that every container has."""
        engine, name = self.owner.engine, f"sandboxd-{role}-{self.directory.name}"
        door = self.directory / f"{role}.sock"
        mounts = [(str(self.init), _INIT, False), (str(door), _SOCKET, False)]
        mounts += [(bind.source, bind.target, bind.writable) for bind in binds]
        for path in (path for mount in mounts for path in mount[:2]):
            # Its API joins a mount's fields with commas, and then reads them as CSV.
            if engine.is_podman and set(path) & set(',"\r\n'):
                raise RequestError(f"Podman cannot mount {path!r}; rename it, or grant less")
        self.afterwards.callback(engine.discard, name)
        with ExitStack() as stack:
            # It takes one connection. Later the tool sees a socket that leads nowhere.
            with _listening(door) as listener:
                engine.create(name, self._config(user, settings, mounts))
                engine.start(name)
                control = stack.enter_context(_accept(listener, engine, name))
            control.settimeout(_PATIENCE)
            (root,) = _answer(control)
            stack.callback(os.close, root)
            peer = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            yield Container(name, control, root, struct.unpack("iII", peer)[1])

    def _config(
        self, user: str, settings: Mapping[str, Any], mounts: list[tuple[str, str, bool]]
    ) -> dict[str, Any]:
        names = (variable.partition("=")[0] for variable in self.config.get("Env") or ())
        return {
            "Image": self.image_id,
            "Entrypoint": [_INIT],
            "Cmd": [_SOCKET],
            # The image's variables are for the tool. Some would steer the init's C library.
            "Env": [f"{name}=" for name in names],
            "User": user,
            "WorkingDir": "/",
            "Labels": {LABEL: str(self.owner.directory)},
            "Healthcheck": {"Test": ["NONE"]},
            "StopSignal": "SIGKILL",
            **settings,
            "HostConfig": {
                "AutoRemove": True,
                "ReadonlyRootfs": True,
                "CapDrop": ["ALL"],
                "Init": False,
                "LogConfig": {"Type": "none"},
                "Mounts": [
                    {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
                    for source, target, writable in mounts
                ],
                **settings["HostConfig"],
                # An SELinux label would shut the init off from the daemon, and a tool from grants.
                "SecurityOpt": [
                    *("no-new-privileges", "label=disable"),
                    *settings["HostConfig"].get("SecurityOpt", ()),
                ],
            },
        }


@contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        directory = os.open(path.parent, os.O_PATH)
        try:
            listener.bind(f"/proc/self/fd/{directory}/{path.name}")  # the path may be too long
        finally:
            os.close(directory)
        path.chmod(0o666)  # on the machine, its directory is the guard
        listener.listen(1)
        listener.settimeout(0.5)
        yield listener


def _accept(listener: socket.socket, engine: Engine, name: str) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return listener.accept()[0]
        except TimeoutError:
            if time.monotonic() > deadline or not engine.is_running(name):
                raise HostError(
                    f"a container of {engine.name} could not reach sandboxd; the engine must run "
                    "containers on this kernel, as runc and crun do, and see the daemon's files"
                ) from None


def _answer(control: socket.socket) -> list[int]:
    packet, fds = protocol.receive(control)
    if not packet:
        raise HostError("the container ended while it was being set up")
    if packet.startswith(b"error "):
        _, code, text = packet.split(b" ", 2)
        raise OSError(int(code), os.fsdecode(text))
    return fds
