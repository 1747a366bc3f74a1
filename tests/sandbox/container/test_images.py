"""`sandboxd image`, and which image a name means."""

import json
import secrets
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import wait_until

REGISTRY = Path(__file__).with_name("registry.py").read_text()


@contextmanager
def registry(engine, version, port=0):
    """On the loopback of the engine's own network namespace. Yields its port."""
    api = engine.api
    on_engines_network = api.create_host_config(network_mode="host")
    command = ["python3", "-c", REGISTRY, str(port), version]
    container = api.create_container(engine.image, command, host_config=on_engines_network)
    try:
        api.start(container)
        yield int(wait_until(lambda: api.logs(container, stderr=False)))
    finally:
        api.remove_container(container, force=True)


def listed(daemon):
    (row,) = json.loads(daemon.cli("image", "list", "--json").stdout)
    return row


@pytest.mark.slow
def test_only_the_user_pulls_and_only_an_update_moves_a_name(configure, engine):
    with registry(engine, secrets.token_hex()) as port:
        name = f"127.0.0.1:{port}/tool"
        daemon = configure(image=name)
        assert f"run `sandboxd image pull {name}`" in daemon.run(["true"]).report.reason
        assert not listed(daemon)["present"]
        pulled = daemon.cli("image", "pull")
        assert "Pull complete" in pulled.stderr
    first = engine.api.inspect_image(name)["Id"]
    assert pulled.stdout == f"{name} is fixed to {first[7:19]}\n"
    with registry(engine, secrets.token_hex(), port):
        engine.api.pull(name)
        again = json.loads(daemon.cli("image", "pull", name, "--json").stdout)
        assert again == [{"image": name, "fixed_to": first}]
        engine.api.remove_image(name)
        assert daemon.cli("image", "pull", "--update").returncode == 0
    second = engine.api.inspect_image(name)["Id"]
    assert second != first
    row = listed(daemon)
    assert (row["image"], row["fixed_to"], row["present"]) == (name, second, True)
    assert "default" in row["profiles"]
    failed = daemon.cli("image", "pull", "--update")
    assert failed.returncode == 1
    assert f"could not pull {name}" in failed.stderr
    for image in (first, second):
        engine.api.remove_image(image)
    assert f"run `sandboxd image pull --update {name}`" in daemon.run(["true"]).report.reason


def test_a_call_runs_the_fixed_image_until_it_is_updated(configure, engine, tag):
    engine.build(tag, f"FROM {engine.bare_image}\nENV VERSION=one")
    daemon = configure(image=tag, parked=1)
    assert daemon.sh("echo $VERSION").stdout == b"one\n"
    engine.build(tag, f"FROM {engine.bare_image}\nENV VERSION=two")
    assert daemon.sh("echo $VERSION").stdout == b"one\n"
    assert daemon.cli("image", "pull", "--update", f"{tag}:latest").returncode == 0
    assert daemon.sh("echo $VERSION").stdout == b"two\n"


@pytest.mark.parametrize(
    ("kind", "command"),
    [("python", ["python", "-c", "print(6 * 7)"]), ("node", ["node", "-p", "6 * 7"])],
)
@pytest.mark.slow
def test_the_shipped_images_build_on_any_base(configure, engine, tag, kind, command):
    daemon = configure(image=tag)
    built = daemon.cli("image", "build", kind, "--base", engine.image, "--tag", tag, "--json")
    assert built.returncode == 0, built.stderr
    assert json.loads(built.stdout) == {"image": tag, "fixed_to": listed(daemon)["fixed_to"]}
    assert "Step 1/" in built.stderr
    assert daemon.run(command).stdout == b"42\n"


def test_a_failed_build_shows_why(configure, engine, tag):
    failed = configure().cli("image", "build", "node", "--base", engine.bare_image, "--tag", tag)
    assert failed.returncode == 1
    assert "node: not found" in failed.stderr
    assert f"could not build {tag}" in failed.stderr
