"""Nothing starts before a person has said yes, and a yes serves one call."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from sandboxd.base.errors import BusyError, RequestError
from sandboxd.gate.approval.approvals import MAX_REQUESTS
from sandboxd.rpc.v1.trust_pb2 import AnswerApprovalRequest, ListApprovalsRequest
from tests.gate.scenes import ACCEPT, fresh, on_a_terminal, on_record, service
from tests.support import wait_until
from tests.support.mcp_host import LEGACY, MODERN, Host, RpcError, report, text

ASK = """
[clients.default]
allow = ["pay"]
ask = [{ tool = "pay", argument = "amount", above = 100 }]
"""


def answer(daemon, approval_id, approve=True):
    with service(daemon) as trust:
        trust.AnswerApproval(AnswerApprovalRequest(id=approval_id, approve=approve))


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_the_host_asks_and_only_a_yes_runs_the_call(daemon, till, tmp_path, revision):
    daemon.configure(till.config + 'sensitive = ["card"]' + ASK)
    questions, answers = (
        [],
        [{"action": "decline"}, {"action": "cancel"}, ACCEPT, {"action": "decline"}],
    )

    def person(question):
        questions.append((question["message"], till.paid))
        return answers.pop(0)

    with Host(daemon, revision=revision, on_elicit=person) as host:
        assert not host.call("pay", {"amount": 100})["isError"]
        calls = [report(host.call("pay", {"amount": 101, "card": "c4rd"})) for _ in range(4)]
    assert [call["outcome"] for call in calls] == ["denied", "denied", "ok", "denied"]
    assert till.paid == ["100", "101"]
    message, paid_when_asked = questions[2]
    assert paid_when_asked == ["100"]
    assert all(part in message for part in ("pay", '"amount": 101', f"writes {tmp_path}"))
    assert "c4rd" not in message
    recorded = [on_record(daemon, call["call_id"]) for call in calls]
    assert [one["approvals"][0]["answer"] for one in recorded] == ["no", "no", "once", "no"]
    assert all(one["decision"] == "ask" and "above = 100" in one["rule"] for one in recorded)


def test_an_approval_can_be_neither_replayed_nor_forged(daemon, till):
    daemon.configure(till.config + ASK)
    with Host(daemon, revision=MODERN, on_elicit=lambda _: ACCEPT) as host:

        def attempt(amount, **more):
            try:
                return host.request(
                    "tools/call", {"name": "pay", "arguments": {"amount": amount}} | more
                )
            except RpcError as error:
                return {"error": error}

        asked = attempt(200)
        yes = {"inputResponses": dict.fromkeys(asked["inputRequests"], ACCEPT)}
        state = asked["requestState"]
        attempt(200, **yes)
        attempt(200, **yes, requestState="forged")
        attempt(200, **yes, requestState=state[:-4] + state[-4:].swapcase()[::-1] + "A")
        attempt(900, **yes, requestState=attempt(200)["requestState"])
        assert till.paid == []
        assert report(attempt(200, **yes, requestState=state))["outcome"] == "ok"
        attempt(200, **yes, requestState=state)
        assert till.paid == ["200"]


@pytest.mark.slow
def test_a_host_that_cannot_ask_sends_the_user_to_a_terminal(daemon, till):
    daemon.configure(till.config + ASK + '[clients.other]\nask = ["pay"]')
    with Host(daemon) as host:
        refused = host.call("pay", {"amount": 300})
        approval = report(refused)["approval_id"]
        assert report(refused)["outcome"] == "approval_required"
        assert f"sandboxd approve {approval}" in text(refused)
        listed = json.loads(daemon.cli("approvals", "--json").stdout)
        assert [one["arguments"] for one in listed if one["id"] == approval] == [{"amount": 300}]

        assert "terminal" in daemon.cli("approve", approval, input="y\n").stderr
        assert on_a_terminal(daemon, "approve", approval, typed=b"\n").returncode == 1
        claimed = host.call("pay", {"amount": 300}, meta={"sandboxd/report": report(refused)})
        assert report(claimed)["approval_id"] == approval
        shown = on_a_terminal(daemon, "approve", approval, typed=b"y\n")
        assert (shown.returncode, b'"amount": 300' in shown.stdout) == (0, True)

        assert host.call("pay", {"amount": 301})["isError"]
        assert daemon.client(name="other").call("pay", {"amount": 300}).is_error
        assert till.paid == []
        paid = report(host.call("pay", {"amount": 300}))
        assert on_record(daemon, paid["call_id"])["approvals"][0]["approval_id"] == approval

        second = report(host.call("pay", {"amount": 300}))["approval_id"]
        with pytest.raises(RequestError, match="no request"):
            answer(daemon, approval)
        assert daemon.cli("deny", second).returncode == 0
        assert report(host.call("pay", {"amount": 300}))["outcome"] == "denied"
    assert till.paid == ["300"]


def test_no_answer_means_no_and_a_terminal_can_answer_for_the_host(daemon, till):
    over = Event()

    def absent(_):
        over.wait()
        return ACCEPT

    def waiting():
        with service(daemon) as trust:
            listed = trust.ListApprovals(ListApprovalsRequest()).approvals
        return [one.id for one in listed if b"402" in one.arguments_json]

    daemon.configure(till.config + ASK + '[trust]\napproval_expires = "50ms"')
    with Host(daemon, revision=LEGACY, on_elicit=absent) as host, ThreadPoolExecutor() as pool:
        try:
            assert "nobody answered" in text(host.call("pay", {"amount": 401}))
            daemon.configure(till.config + ASK)
            call = pool.submit(host.call, "pay", {"amount": 402})
            wait_until(waiting)
            answer(daemon, *waiting())
            assert not call.result()["isError"]

            daemon.configure(till.config + ASK + 'approve_in = "terminal"')
            assert report(host.call("pay", {"amount": 403}))["outcome"] == "approval_required"
        finally:
            over.set()
    assert till.paid == ["402"]


def test_an_unused_approval_expires(daemon, till):
    daemon.configure(till.config + ASK)
    client = daemon.client()
    approval = client.call("pay", {"amount": 500}).report.approval_id
    daemon.configure(till.config + ASK + '[trust]\napproval_expires = "0.001ms"')
    client.tools()
    answer(daemon, approval)
    assert client.call("pay", {"amount": 500}).report.outcome == "approval_required"
    assert till.paid == []


def test_a_retry_of_an_approved_call_is_not_asked_about_again(daemon, till):
    daemon.configure(till.config + ASK)
    client, key = daemon.client(), fresh("key")
    answer(daemon, client.call("pay", {"amount": 600}, idempotency_key=key).report.approval_id)
    for _ in range(2):
        client.call("pay", {"amount": 600}, idempotency_key=key).check()
    assert till.paid == ["600"]


def test_one_client_cannot_fill_the_list_for_another(daemon, till):
    name = fresh("eager")
    daemon.configure(till.config + ASK + f'[clients.{name}]\nask = ["pay"]')
    client = daemon.client(name=name)
    for amount in range(MAX_REQUESTS):
        assert client.call("pay", {"amount": amount}).report.approval_id
    with pytest.raises(BusyError, match="wait for approval"):
        client.call("pay", {"amount": MAX_REQUESTS})
    assert daemon.client().call("pay", {"amount": 700}).report.approval_id
