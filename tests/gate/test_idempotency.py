"""A call with a key runs once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd.base.errors import UnavailableError
from tests.gate.scenes import fresh, last_on_record, on_record, stored_bytes
from tests.support import wait_until
from tests.support.mcp_host import Host, report, text

KEY = "sandboxd/idempotency-key"
CLIENTS = '[clients.a]\nallow = ["pay"]\n[clients.b]\nallow = ["pay"]\n'


@pytest.mark.slow
def test_a_retried_payment_is_made_once_also_after_a_restart(own_daemon, till):
    own_daemon.configure(till.config)
    own_daemon.start()
    with Host(own_daemon) as host:
        first = host.call("pay", {"amount": 5}, meta={KEY: "one"})
        again = host.call("pay", {"amount": 5.0}, meta={KEY: "one"})
        assert text(again) == text(first)
        assert report(again)["replay_of"] == report(first)["call_id"]
        assert on_record(own_daemon, report(again)["call_id"])["decision"] == "replay"

        other = host.call("pay", {"amount": 6}, meta={KEY: "one"})
        assert other["isError"]
        assert report(first)["call_id"] in text(other)

        till.hold.touch()
        with ThreadPoolExecutor() as pool:
            crashing = pool.submit(
                own_daemon.client().call, "pay", {"amount": 7}, meta={KEY: "two"}
            )
            wait_until(lambda: "7" in till.paid)
            own_daemon.kill()
            assert isinstance(crashing.exception(), UnavailableError)
        till.hold.unlink()
        own_daemon.start()

        assert text(host.call("pay", {"amount": 5}, meta={KEY: "one"})) == text(first)
        unknown = host.call("pay", {"amount": 7}, meta={KEY: "two"})
        assert (unknown["isError"], report(unknown)["outcome"]) == (True, "unknown")
        assert till.paid == ["5", "7"]
        assert "receipt 3" in text(host.call("pay", {"amount": 5}, meta={KEY: "three"}))


def test_a_client_cannot_get_anothers_stored_result(daemon, till):
    daemon.configure(till.config + CLIENTS)
    key = fresh("key")
    mine = daemon.client(name="a").call("pay", {"amount": 5}, idempotency_key=key)
    with Host(daemon, "--client", "b") as host:
        theirs = host.call("pay", {"amount": 5}, meta={KEY: key, "client": "a"})
    assert "receipt 2" in text(theirs)
    assert "replay_of" not in report(theirs)
    assert daemon.client(name="a").call("pay", {"amount": 5}, idempotency_key=key).text == mine.text
    assert "receipt 1" in mine.text


def test_concurrent_repeats_wait_for_the_first(daemon, till):
    daemon.configure(till.config + 'idempotency.arguments = ["order"]')
    client, arguments = daemon.client(), {"amount": 5, "order": fresh("order")}
    till.hold.touch()
    with ThreadPoolExecutor(8) as pool:
        # Each has a key of its own, which the config's key overrules.
        calls = [
            pool.submit(client.call, "pay", arguments, idempotency_key=fresh("")) for _ in range(8)
        ]
        wait_until(lambda: till.paid)
        till.hold.unlink()
    assert {call.result().text for call in calls} == {calls[0].result().check().text}
    assert till.paid == ["5"]
    assert client.call("pay", arguments | {"amount": 6}).is_error
    assert not client.call("pay", {"amount": 6, "order": fresh("order")}).is_error


def test_a_cancelled_call_is_not_run_again(daemon, till):
    daemon.configure(till.config)
    till.hold.touch()
    meta = {KEY: fresh("key")}
    with Host(daemon) as host:
        first = host.start("tools/call", {"name": "pay", "arguments": {"amount": 5}, "_meta": meta})
        wait_until(lambda: till.paid)
        host.cancel(first)
        assert report(host.call("pay", {"amount": 5}, meta))["outcome"] == "unknown"
    assert till.paid == ["5"]


def test_a_call_that_never_got_a_sandbox_leaves_its_key_free(daemon, till, tmp_path):
    later = tmp_path / "later"
    daemon.configure(till.config.replace("write =", f'read = ["{later}"]\nwrite ='))
    key = fresh("key")
    assert daemon.client().call("pay", {"amount": 5}, idempotency_key=key).is_error
    later.mkdir()
    daemon.client().call("pay", {"amount": 5}, idempotency_key=key).check()


def test_keys_expire(daemon, till):
    daemon.configure(till.config + 'idempotency.expires = "1ms"')
    client, key = daemon.client(), fresh("key")
    client.call("pay", {"amount": 5}, idempotency_key=key).check()
    wait_until(lambda: not client.call("pay", {"amount": 5}, idempotency_key=key).report.replay_of)
    assert till.paid == ["5", "5"]


@pytest.mark.parametrize("key", ["", 5, None, "k" * 257])
def test_a_malformed_key_runs_nothing(daemon, till, key):
    daemon.configure(till.config)
    assert "idempotency key" in daemon.client().call("pay", {"amount": 5}, meta={KEY: key}).text
    assert not till.paid


def test_sensitive_arguments_and_secrets_are_stored_nowhere(daemon, till, tmp_path_factory):
    card, secret, visible = fresh("card"), fresh("secret"), fresh("order")
    (file := tmp_path_factory.mktemp("secret") / "key").write_text(secret)
    daemon.configure(till.config + f'sensitive = ["card"]\nsecrets.KEY.file = "{file}"')
    client = daemon.client()
    arguments = {"amount": 5, "card": card, "order": f"{visible} {secret}"}
    for _ in range(2):
        assert card in client.call("pay", arguments, idempotency_key=visible).text
    assert last_on_record(daemon)["arguments"]["card"] == "[sensitive]"
    assert "too long" in client.call("pay", {"amount": 5, "card": card * 99}).text
    with pytest.raises(Exception, match="unknown tool"):
        client.call("pya", arguments)
    stored = stored_bytes(daemon)
    assert [word.encode() in stored for word in (visible, card, secret)] == [True, False, False]
