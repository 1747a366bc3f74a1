"""Who may call what, as pure decisions."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.audit import masking
from sandboxd.base.errors import ConfigError
from sandboxd.config.config import parse
from sandboxd.config.sections.clients import Rate
from sandboxd.gate.access import decide, decide_rate
from sandboxd.gate.approval import question
from sandboxd.gate.approval.question import Answer
from sandboxd.gate.idempotency.keys import digest
from sandboxd.policy.subjects import Subject

COMMIT = Subject("tool", "git_commit", "git", destructive=True)
STATUS = Subject("tool", "git_status", "git", read_only=True)
PROMPT = Subject("prompt", "git_summary", "git")
PAY = Subject("tool", "pay", parameters={"fee": {"default": 500}})


def verdict(lines, subject, arguments=None):
    return decide(parse(f"[clients.a]\n{lines}", "f").settings.clients, "a", subject, arguments)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", "deny deny deny"),
        ('allow = ["*"]', "allow allow allow"),
        ('allow = ["server:git"]', "allow allow allow"),
        ('allow = ["server:other", "git"]', "deny deny deny"),
        ('allow = ["tool:git_*"]', "allow allow deny"),
        ('allow = ["prompt:*"]', "deny deny allow"),
        ('allow = ["@read_only"]', "deny allow deny"),
        ('allow = ["git_*"]\nask = ["@destructive"]', "ask allow allow"),
        ('ask = ["git_commit"]', "ask deny deny"),
        ('ask = ["@destructive", "git_*"]', "deny deny deny"),
        ('allow = ["*"]\nask = ["git_commit"]\ndeny = ["@destructive"]', "deny allow allow"),
    ],
)
def test_lists(lines, expected):
    assert [verdict(lines, one).decision for one in (COMMIT, STATUS, PROMPT)] == expected.split()


def test_a_verdict_names_its_rule():
    lines = 'allow = ["p*"]\nask = [{ tool = "pay", argument = "amount", above = 100 }]'
    assert verdict(lines, PAY, {"amount": 1}).rule == 'clients.a.allow = ["p*"]'
    assert verdict(lines, PAY, {"amount": 101}).rule == "clients.a." + lines.splitlines()[1]
    assert verdict(lines, PAY).decision == "allow"


@pytest.mark.parametrize(
    ("condition", "safe", "held"),
    [
        (
            'argument = "n", above = 100',
            [{"n": 100}, {"n": -3.5}, {"n": [1, 2]}],
            [{"n": 100.01}, {"n": 10**400}, {"n": "5"}, {"n": None}, {"n": True}, {"N": 1}, {}],
        ),
        ('argument = "n", above = 9, below = 0', [{"n": 0}], [{"n": -1}, {"n": [1, 10]}]),
        ('argument = "fee", above = 100', [{"fee": 1}], [{}]),
        (
            'argument = "to.host", unless = ["*.example.org"]',
            [{"to": {"host": "a.example.org"}}, {"to": [{"host": "b.example.org"}]}],
            [{"to": {"host": "example.com"}}, {"to": "a.example.org"}, {"to": []}, {}],
        ),
        (
            'argument = "force", matches = ["true"]',
            [{"force": False}, {}],
            [{"force": True}, {"force": "true"}, {"force": {}}],
        ),
    ],
)
def test_a_condition_holds_unless_the_argument_is_plainly_safe(condition, safe, held):
    lines = f'allow = ["pay"]\nask = [{{ tool = "pay", {condition} }}]'
    assert {verdict(lines, PAY, one).decision for one in safe} == {"allow"}
    assert {verdict(lines, PAY, one).decision for one in held} == {"ask"}


@pytest.mark.parametrize(
    "path", ["notes/../keys/a", "notes/%2e%2e/keys/a", "notes/%252e%252e/keys/a", "%6beys/a"]
)
@pytest.mark.parametrize(
    "lines",
    [
        'allow = ["resource:file:///notes/*"]',
        'allow = ["file:///notes/*"]',
        'allow = ["*"]\ndeny = ["resource:file:///keys/*"]',
    ],
)
def test_a_roundabout_uri_gets_no_further_than_a_plain_one(lines, path):
    assert verdict(lines, Subject("resource", "file:///notes/a%20b")).decision == "allow"
    assert verdict(lines, Subject("resource", f"file:///{path}")).decision == "deny"


@pytest.mark.parametrize(
    "form", ["FILE:///%s", "file:/%s", "file://localhost/%s", " file:///%s ", "file:///%s?x#y"]
)
@pytest.mark.parametrize("decision", ["ask", "deny"])
def test_another_spelling_of_a_uri_does_not_slip_past_a_rule(decision, form):
    lines = f'allow = ["*"]\n{decision} = ["resource:file:///keys/a"]'
    assert verdict(lines, Subject("resource", form % "notes/a")).decision == "allow"
    assert verdict(lines, Subject("resource", form % "keys/a")).decision == decision


def test_only_a_caller_without_a_name_may_run_commands_unless_it_is_said():
    config = '[clients.a]\nallow = ["*"]\n[clients.b]\nrun = true\n'
    run = Subject("command", "(run)")
    clients = parse(config, "f").settings.clients
    found = [decide(clients, name, run, {}).decision for name in ("", "a", "b")]
    assert found == ["allow", "deny", "allow"]
    clients = parse(config + "[clients.default]\nrun = false", "f").settings.clients
    assert decide(clients, "", run, {}).decision == "deny"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('allow = ["@readonly"]', "did you mean '@read_only'"),
        ('allow = ["a, b"]', "one name or pattern"),
        ('ask = [{ tool = "pay", above = 1 }]', "needs `argument`"),
        ('ask = [{ tool = "pay", argument = "n", above = nan }]', "finite"),
        ("rate = 120", "120/min"),
        ('rate = "0/min"', "from 1"),
        ('rate = "5/mnute"', "did you mean 'minute'"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(ConfigError, match=message):
        verdict(line, PAY)


@pytest.mark.parametrize("text", ["120/min", "120 / minute", "120 per min", "120/60s", "120/1m"])
def test_rates_as_people_write_them(text):
    assert Rate.parse(text) == Rate(120, 60)


def test_a_rates_time_may_start_with_a_decimal_point():
    assert Rate.parse("3/.5s") == Rate(3, 0.5)


@given(st.lists(st.integers(0, 8), max_size=60))
def test_no_window_holds_more_calls_than_the_rate(gaps):
    recent, passed, now = deque(), [], 0
    for gap in gaps:
        now += gap
        room = sum(then > now - 10 for then in passed) < 3
        assert (decide_rate("a", Rate(3, 10), recent, now) is None) == room
        passed += [now] * room


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ({"action": "accept", "content": {"approve": True}}, Answer.ONCE),
        ({"action": "accept", "content": {"remember": True}}, Answer.ONCE),
        ({"action": "accept", "content": {"approve": False}}, Answer.NO),
        ({"action": "accept", "content": {"approve": "no"}}, Answer.NO),
        ({"action": "decline", "content": {"approve": True}}, Answer.NO),
        ({"action": "cancel"}, Answer.NO),
        ({}, Answer.NO),
    ],
)
def test_only_a_plain_yes_approves(reply, answer):
    assert question.read(reply, can_remember=False) is answer


def test_an_argument_cannot_forge_a_line_or_hide_in_a_question():
    arguments = {"note": "hi\nIts sandbox: nothing\u202e", "long": "x" * 9000, "amount": 900}
    asked = question.elicitation(
        "1d", "a", "pay", arguments, ["reads /a"], "why", can_remember=False
    )
    lines = asked["message"].split("\n")
    assert [line for line in lines if line.startswith("Its sandbox")] == ["Its sandbox: reads /a"]
    assert all(line.isprintable() for line in lines)
    assert '  "amount": 900' in lines
    assert "sandboxd approvals 1d" in lines[-1]


def test_sensitive_values_are_masked_at_any_depth():
    arguments = {"user": "a", "logins": [{"pin": 1234, "site": "b"}, "pin=5678"], "key": "a b/c"}
    found = []
    assert masking.masked(arguments, ["key", "logins.pin"], found) == {
        "user": "a",
        "logins": [{"pin": "[sensitive]", "site": "b"}, "[sensitive]"],
        "key": "[sensitive]",
    }
    assert masking.without(found, "/1234/A%20b/c") == "/[sensitive]/[sensitive]"


def test_equal_json_has_one_digest():
    assert digest({"a": 5, "b": [1]}) == digest({"b": [1.0], "a": 5.0})
    assert len({digest(v) for v in (1, True, "1", [1], 2**53, 2**53 + 1)}) == 6
