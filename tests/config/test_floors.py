import os
from dataclasses import replace

import pytest

from sandboxd.base.errors import DeniedError
from sandboxd.config.ceiling import Ceiling
from sandboxd.config.config import parse
from sandboxd.config.document import Document
from sandboxd.config.system_config import overridden
from tests.config.test_ceiling import HOME, admit


def ceiling(text):
    return Ceiling(Document(text, "ceiling.toml"), HOME, os.path.realpath)


@pytest.mark.parametrize(
    ("key", "floor", "laxer", "stricter"),
    [
        ("daemon.audit_max_age", '"90d"', '"1s"', '"1y"'),
        ("daemon.audit_max_size", '"2GiB"', '"1MiB"', '"3GiB"'),
        ("daemon.changes_max_age", '"2d"', '"1d"', '"3d"'),
        ("daemon.cgroups", '"auto"', '"off"', '"required"'),
        ("trust.combination", '"ask"', '"off"', '"deny"'),
        ("trust.approval_expires", '"5min"', '"1d"', '"1min"'),
        ("proxy.url", '"http://proxy.test:3128"', '""', '"http://proxy.test:3128"'),
    ],
)
def test_a_laxer_setting_is_raised_to_its_floor(key, floor, laxer, stricter):
    bound = ceiling(f"{key} = {floor}")
    at_floor, lax, strict = (parse(f"{key} = {v}", "my.toml") for v in (floor, laxer, stricter))
    section, name = key.split(".")
    values = [getattr(getattr(bound.bind(c).settings, section), name) for c in (lax, strict)]
    assert values == [getattr(getattr(c.settings, section), name) for c in (at_floor, strict)]
    assert [len(overridden(bound, one)) for one in (lax, strict)] == [1, 0]


def test_no_other_key_undoes_a_floor():
    config = parse(
        'trust.unpinned = ["s"]\nproxy.bypass = ["*"]\n'
        'daemon = { audit_max_size = "1MiB", max_landlock_abi = 2, engine = "/mine" }',
        "my.toml",
    )
    bound = ceiling(
        'trust.unpinned = false\nproxy.url = "http://p.test"\n'
        'daemon = { audit_max_age = "30d", max_landlock_abi = false, engines = ["/run/e"] }'
    ).bind(config)
    assert (bound.settings.trust.unpinned, bound.settings.proxy.bypass) == ([], [])
    daemon = bound.daemon
    assert (daemon.audit_max_size, daemon.max_landlock_abi, daemon.engine) == (
        2**30,
        None,
        "/run/e",
    )


@pytest.mark.parametrize(
    ("key", "profile", "server", "uses"),
    [
        ("grants.ask_network", "ask_network = true", None, ()),
        ("remote_servers", "", 'url = "https://a.test/mcp"', ()),
        ("ask_paths", "", 'command = ["s"]\nask_paths = true', ()),
        ("sampling", "", 'command = ["s"]\nsampling = true', ()),
        ("run", "", None, ["run"]),
        ("listen", "", None, ["listen"]),
        ("lasting_shell", "", None, ["lasting_shell"]),
    ],
)
def test_the_ceiling_can_turn_a_feature_off(key, profile, server, uses):
    admit(f"{key} = true", profile, server, uses=uses)
    admit(f"{key} = false", "", 'command = ["s"]')
    with pytest.raises(DeniedError, match=key):
        admit(f"{key} = false", profile, server, uses=uses)


def test_a_candidate_sees_answered_hosts_and_the_back_end_that_was_chosen():
    policy = replace(parse("", "").profile("default", home=HOME, project=None).network, asks=True)
    candidate = ceiling('backends = ["process"]\ngrants.network = ["a.test"]')
    assert not candidate.refusal_of_use(policy, [{"host": "a.test", "port": 443}], "process")
    assert "b.test" in candidate.refusal_of_use(policy, [{"host": "b.test", "port": 443}], None)
    assert "backends" in candidate.refusal_of_use(policy, [], "landlock")
