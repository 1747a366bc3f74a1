import pytest

from sandboxd.admin.tuning.settings_difference import RULES
from sandboxd.config.config import ConfigSettings
from sandboxd.config.schema_walker import SchemaNode
from tests.admin.tuning.test_profile_command import changes

SERVER, CLIENT = '[servers.s]\ncommand = ["s"]\n', '[clients.c]\nallow = ["a_*"]\n'
PAY = CLIENT + 'ask = [{ tool = "a_pay", argument = "n", above = %d }]'


def test_every_key_of_the_config_is_classified():
    """A new key needs a line in RULES that says which way it widens, or that it is harmless."""
    keys = [key for key, node in SchemaNode.of(ConfigSettings).walk() if not list(node.walk())]
    # A secret and a rule are each compared whole, by these fields.
    within = {"secrets.NAME": "file env command credential hosts ask plain_http prefix"}
    within |= dict.fromkeys(("ask[]", "deny[]"), "tool argument above below matches unless")
    for table, fields in within.items():
        for name in fields.split():
            keys = [
                key.replace(f"{table}.{name}", table.split(".")[0].rstrip("[]")) for key in keys
            ]
    assert set(keys) == set(RULES)


@pytest.mark.parametrize(
    ("less", "more"),
    [
        ("", 'trust.combination = "off"'),
        ("", 'trust.unpinned = ["s"]'),
        ("", 'daemon.audit_max_age = "1s"'),
        ("", 'daemon.cgroups = "off"'),
        ("", 'proxy.bypass = ["a.test"]'),
        ("", 'profiles.default.backend = "landlock"'),
        ("", "profiles.default.ask_network = true"),
        ("", 'profiles.default.network = ["@registries"]'),
        ("", "profiles.default.publish = [3000]"),
        ('export.ocsf = "/log"', 'export = { ocsf = "/log", arguments = true }'),
        (CLIENT, '[clients.c]\nallow = ["*"]'),
        (CLIENT, CLIENT + "run = true"),
        (CLIENT, CLIENT + 'approved.a_b = "digest"'),
        (CLIENT + 'deny = ["a_*"]', CLIENT + 'deny = ["a_b"]'),
        (CLIENT + 'rate = "5/min"', CLIENT),
        (CLIENT + 'approve_in = "terminal"', CLIENT),
        (PAY % 10, PAY % 100),
        ('[clients.default]\nallow = ["a"]', ""),
        (SERVER, SERVER + "ask_paths = true"),
        (SERVER, SERVER + 'may_write = ["~"]'),
        (SERVER, SERVER + "sampling = true"),
        (SERVER, SERVER + "tools.send.labels.sends = false"),
        (SERVER + "preload = false", SERVER),
        (SERVER + 'projects = ["/a"]', SERVER),
        (SERVER + 'sensitive = ["a"]', SERVER),
        ("tools.run_shell.enabled = false", ""),
    ],
)
def test_diff_sees_each_way_to_widen(less, more):
    assert {one[0] for one in changes(less, more)} == {"wider"}
    assert {one[0] for one in changes(more, less)} == {"narrower"}


def test_diff_sees_what_has_no_opposite():
    remote = '[servers.r]\nurl = "https://a.test/%s"'
    assert changes(remote % "a", remote % "b") == [("wider", "servers.r", "url")]
    assert changes('export.ocsf = "/log"', "") == [("wider", "export", "ocsf")]
    assert ("wider", "clients.c", "allow") in changes(CLIENT, CLIENT + 'ask = ["pay"]')
    assert changes(CLIENT, '[clients.c]\nallow = ["a_b", "a_*"]\n[daemon]\nparked = 9') == []
