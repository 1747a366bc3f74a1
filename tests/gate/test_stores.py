"""The stores of pins, tokens, exposure and results."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from sandboxd.base.errors import HostError
from sandboxd.gate.exposure.combination import ExposingCall, Exposure
from sandboxd.gate.exposure.store import ExposureStore
from sandboxd.gate.idempotency.keys import digest
from sandboxd.gate.idempotency.store import FirstCall, ResultStore, Slot
from sandboxd.gate.identity.token_store import TokenStore
from sandboxd.gate.pins.store import PinStore
from tests.audit.records import edit


@pytest.fixture
def opened(tmp_path):
    def open_(kind, dump=False):
        if dump:
            name = kind.FILE.replace(".db", "_format_1.sql")
            edit(tmp_path / kind.FILE, Path(__file__).with_name(name).read_text())
        return stack.enter_context(closing(kind(tmp_path)))

    with ExitStack() as stack:
        yield open_


def slot(key, amount=5, client="editor"):
    return Slot(client, digest("given", key), digest("pay", {"amount": amount}, None))


def test_pins_of_format_1_open_and_change(opened):
    store = opened(PinStore, dump=True)
    assert json.loads(store.of("notes")["read"])["description"] == "Reads a note."
    store.pin("notes", {"read": "", "odd\udc80": "{}"})
    assert store.of("notes") == {"(instructions)": '""', "odd\udc80": "{}"}


def test_tokens_of_format_1_open_and_can_be_revoked(opened):
    store = opened(TokenStore, dump=True)
    assert store.find("sbxd_0a0a0a0a_example").client == "editor"
    assert store.revoke("0a0a0a0a")
    assert store.find("sbxd_0a0a0a0a_example") is None


def test_exposure_of_format_1_opens_and_expires(opened, monkeypatch):
    store = opened(ExposureStore, dump=True)
    assert store.of("host") == {
        Exposure.PRIVATE: ExposingCall("1111", "read"),
        Exposure.UNTRUSTED: ExposingCall("2222", "fetch"),
    }
    store.add("new", Exposure.PRIVATE, ExposingCall("3333", "read"))
    store.prune()
    assert store.of("new")
    monkeypatch.setattr("sandboxd.gate.exposure.store.KEPT_SECONDS", -1)
    store.prune()
    assert not store.of("new")


def test_results_of_format_1_open_only_for_the_same_call(opened):
    store = opened(ResultStore, dump=True)
    assert b"receipt 1" in store.first(slot("paid")).result
    assert store.first(slot("paid", amount=6)) == FirstCall("paid-call", False, None)
    assert store.first(slot("crashed")) == FirstCall("crashed-call", True, None)
    assert store.first(slot("paid", client="other")) is None


def test_a_result_moved_to_another_client_does_not_open(opened):
    store = opened(ResultStore, dump=True)
    edit(store.path, "UPDATE results SET client = 'other'")
    with pytest.raises(HostError, match="damaged"):
        store.first(slot("paid", client="other"))


def test_an_expired_key_can_be_taken_again(opened):
    store = opened(ResultStore)
    store.claim(slot("key"), "first", -1)
    assert store.first(slot("key")) is None
    store.claim(slot("key"), "second", 60)
    assert store.first(slot("key")).call_id == "second"


def test_a_full_store_refuses_new_keys_and_keeps_the_old(opened, monkeypatch):
    store = opened(ResultStore)
    store.claim(slot("old"), "first", 60)
    monkeypatch.setattr("sandboxd.gate.idempotency.store.MAX_BYTES", 1)
    with pytest.raises(HostError, match="expire"):
        store.claim(slot("new"), "second", 60)
    assert store.first(slot("old"))


def test_an_expired_token_is_not_found(opened):
    store = opened(TokenStore)
    assert store.find(store.create("editor", 60)[1])
    assert not store.find(store.create("editor", -1)[1])


def test_reading_makes_no_file(opened, tmp_path):
    assert not opened(PinStore).of("notes")
    assert not opened(TokenStore).all()
    opened(ExposureStore).prune()
    assert not list(tmp_path.iterdir())
