"""Host rules and address classes, as pure functions: nothing here dials an address."""

from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sandboxd.base.errors import ConfigError
from sandboxd.config.config import parse
from sandboxd.config.sections.network import NetworkSettings
from sandboxd.parsing.addresses import is_internal
from sandboxd.parsing.hostnames import HostnameRule, canonical_hostname

LABELS = st.text("abx", min_size=1, max_size=2)
NAMES = st.lists(LABELS, min_size=1, max_size=3).map(".".join)
PORTS = st.sampled_from([22, 80, 443])
HOSTS = NAMES | st.sampled_from(["localhost", "127.0.0.1", "::1", "10.0.0.1", "10.1.0.1"])
PATTERNS = (
    NAMES
    | NAMES.map("*.{}".format)
    | st.sampled_from(["*", "localhost", "127.0.0.1", "[::1]", "10.0.0.0/8", "10.0.0.0/16"])
)
RULES = st.builds("{}{}".format, PATTERNS, st.just("") | PORTS.map(":{}".format))
PUBLIC = ip_address("93.184.216.34")


def policy(**settings):
    return NetworkSettings(**settings).network_policy()


@given(HOSTS, PORTS)
def test_an_empty_list_allows_nothing(host, port):
    assert not policy().decide(host, port).allowed
    assert policy().ports == ()


@given(NAMES, NAMES, PORTS, PORTS)
def test_a_name_is_allowed_alone_and_on_its_ports(listed, asked, listed_port, port):
    bare, with_port = policy(network=[listed]), policy(network=[f"{listed}:{listed_port}"])
    assert bare.decide(asked, port).allowed == (asked == listed and port in (80, 443))
    assert with_port.decide(asked, port).allowed == ((asked, port) == (listed, listed_port))


@given(NAMES, NAMES)
def test_a_wildcard_matches_whole_labels_and_not_the_apex(suffix, name):
    rule, tail = HostnameRule.parse(f"*.{suffix}"), suffix.split(".")
    assert rule.matches(name) == (name.split(".")[1:][-len(tail) :] == tail)
    assert rule.matches(f"{name}.{suffix}")
    assert not rule.matches(suffix)


@given(st.lists(RULES, max_size=4), RULES, HOSTS, PORTS)
def test_a_denial_wins_over_every_grant(allowed, denied, host, port):
    verdict = policy(network=allowed, deny_network=[denied]).decide(host, port)
    expected = policy(network=allowed).decide(host, port).allowed
    assert verdict.allowed == (expected and not HostnameRule.parse(denied).matches(host, port))


@given(HOSTS, PORTS)
def test_doing_what_a_refusal_says_allows_the_host(host, port):
    wanted = policy().decide(host, port).reason.split('"')[1]
    assert policy(network=[wanted]).decide(host, port).allowed


@given(RULES, RULES, HOSTS, PORTS)
def test_a_rule_matches_all_that_a_rule_it_covers_does(one, other, host, port):
    wide, narrow = HostnameRule.parse(one), HostnameRule.parse(other)
    assert HostnameRule.parse(str(wide)) == wide
    if wide.covers(narrow) and narrow.matches(host, port):
        assert wide.matches(host, port)


@given(st.text(max_size=20) | st.text("aB.-_0x:\0\n é", max_size=8))
def test_a_canonical_name_is_plain_and_stays_as_it_is(text):
    try:
        name = canonical_hostname(text)
    except ValueError:
        return
    assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-:")
    assert canonical_hostname(name) == canonical_hostname(name.upper()) == name


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("API.Example.ORG.", "api.example.org"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("::FFFF:127.0.0.1", "127.0.0.1"),
        ("0:0::1", "::1"),
    ],
)
def test_equal_names_agree(text, name):
    assert canonical_hostname(text) == name


@pytest.mark.parametrize(
    "text",
    [
        *[
            "",
            ".",
            "a..b",
            "a.b..",
            "a\0.b",
            "a b",
            "a\n",
            "a/b",
            "a@b",
            "x" * 64,
            "a." * 127 + "a",
        ],
        *["127.1", "0x7f000001", "2130706433", "0177.0.0.1", "1.2.3.4.", "fe80::1%lo"],
    ],
)
def test_malformed_names_and_odd_addresses_are_refused(text):
    with pytest.raises(ValueError, match="is not"):
        canonical_hostname(text)


@pytest.mark.parametrize(
    "text",
    "0.0.0.0 127.0.0.2 10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 169.254.0.1 224.0.0.1 "  # noqa: SIM905
    "255.255.255.255 :: ::1 ::10.0.0.1 fe80::1 fd00::1 ff02::1 64:ff9b:1::1".split(),
)
def test_internal_addresses_are_known(text):
    assert is_internal(ip_address(text))


@given(st.ip_addresses(v=4) | st.ip_addresses(network="10.0.0.0/8"))
def test_an_ipv4_address_keeps_its_class_inside_ipv6(address):
    number = int(address)
    mapped, nat64 = IPv6Address(f"::ffff:{address}"), IPv6Address(f"64:ff9b::{address}")
    six_to_four = IPv6Address(0x2002 << 112 | number << 80)
    teredo = IPv6Address(0x20010000 << 96 | int(PUBLIC) << 64 | number ^ 0xFFFFFFFF)
    for form in (mapped, nat64, six_to_four, teredo):
        assert is_internal(form) == is_internal(address)
        assert is_internal(form, own=[address])


@given(st.ip_addresses(v=4))
def test_what_the_standard_library_calls_private_is_internal(address):
    assume(address.is_private or address.is_multicast)
    assert is_internal(address)


@pytest.mark.parametrize(
    ("settings", "address", "allowed"),
    [
        ({}, "93.184.216.34", True),
        ({}, "93.184.216.35", False),  # this machine's own
        ({}, "10.0.0.1", False),
        ({"internal_hosts": ["*.test"]}, "10.0.0.1", True),
        ({"internal_hosts": ["*.test"]}, "169.254.0.1", False),
        ({"resolve": {"db.test": "10.0.0.1"}}, "10.0.0.1", True),
        ({"network": ["*", "10.0.0.0/8"]}, "10.0.0.1", True),
        ({"network": ["*", "10.0.0.0/8:22"]}, "10.0.0.1", False),
        ({"deny_network": ["93.184.216.0/24"]}, "64:ff9b::93.184.216.34", False),
    ],
)
def test_an_internal_address_must_be_named(settings, address, allowed):
    rules, own = policy(**{"network": ["*"]} | settings), [IPv4Address("93.184.216.35")]
    assert rules.decide_address("db.test", 443, ip_address(address), own).allowed == allowed


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('network = ["https://api.test/v1"]', "write 'api.test'"),
        ('network = ["api.test/v1"]', "`requests` limits paths"),
        ('network = [".api.test"]', "write '*.api.test'"),
        ('network = ["api*.test"]', "whole first label"),
        ('network = ["api.test:0"]', "from 1 to 65535"),
        ('resolve = { "db.test" = "127.0.0.1:5432" }', "no port"),
        ('requests = { "api.test" = ["/repos"] }', "methods and a path"),
        ('secrets.T = { hosts = ["api.test"] }', "exactly one of"),
        ('secrets.T = { env = "T", hosts = ["*"] }', "name its hosts"),
        ('secrets.T = { env = "T", host = ["api.test"] }', "did you mean 'hosts'"),
    ],
)
def test_a_mistake_in_the_config_comes_with_advice(line, advice):
    with pytest.raises(ConfigError) as raised:
        parse(f"[profiles.web]\n{line}", "sandboxd.toml")
    assert advice in str(raised.value)


def test_warnings_name_exposed_secrets_and_hosts_that_are_not_allowed():
    secrets = {
        "RAW": {"env": "RAW"},
        "FINE": {"env": "FINE", "hosts": ["a.api.test"]},
        "LOST": {"env": "LOST", "hosts": ["other.test"]},
    }
    raw, lost = policy(network=["*.api.test"], secrets=secrets).warnings()
    assert raw.startswith("secret RAW has no `hosts`")
    assert lost == "secret LOST names other.test, which `network` does not allow"
