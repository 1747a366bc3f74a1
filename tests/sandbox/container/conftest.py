"""Daemons whose default profile is a container."""

import secrets
from contextlib import suppress

import docker
import pytest


@pytest.fixture
def configure(daemon, engine):
    """Configures the shared daemon. `profile` adds to its default profile, and may go on."""

    def configure(profile="", *, image=None, engine=engine, parked=0):
        head = f"{engine.config}parked = {parked}\n{engine.profile(image=image)}"
        daemon.configure(head + profile)
        return daemon

    return configure


@pytest.fixture
def tag(engine):
    """A name for a new image. An engine may serve several test processes."""
    name = f"localhost/sandboxd-test/{secrets.token_hex(4)}"
    yield name
    with suppress(docker.errors.APIError):
        engine.api.remove_image(name, force=True)
