import random
import socket
from ipaddress import ip_address

import dns.name
import pytest

from sandboxd.egress import gateway as limits
from sandboxd.egress import resolver
from sandboxd.egress.consent import About, Consent
from tests.egress.bed import open_bed
from tests.support.mocks import HttpMock, TcpMock, public_address


def test_an_allowed_name_gets_its_real_addresses_from_one_lookup(gateway, world):
    world["api.test"] = [address := public_address(), "2606:2800::1"]
    bed = gateway('network = ["api.test"]')
    assert bed.ask("api.test") == bed.ask("API.Test.") == [address]
    assert bed.ask("api.test", "AAAA") == ["2606:2800::1"]
    assert bed.ask("api.test", "TXT") == []
    assert world.asked == ["api.test"]
    assert not bed.denials()


@pytest.mark.parametrize("profile", ["", "network = []", 'network = ["api.test", "*.cdn.test"]'])
def test_an_unlisted_name_reaches_no_resolver_and_is_named(gateway, world, profile):
    bed = gateway(profile)
    for name in ["other.test", "evilapi.test", "api.test.evil.test", "cdn.test", "x.api.test"]:
        world[name] = [public_address()]
        assert bed.ask(name) == bed.ask(name, "TXT") == "NXDOMAIN"
        assert bed.denials() == {name: f'to allow it, add "{name}" to the profile\'s `network`'}
    assert not world.asked


@pytest.mark.parametrize("label", [b"a\0b", b"a.b", b"a b", b"\xc3\xa9", b"*", b"\x1b[2J"])
def test_a_malformed_name_reaches_no_resolver(gateway, world, label):
    bed = gateway('network = ["*"]')
    assert bed.ask(dns.name.Name([label, b"test", b""])) == "NXDOMAIN"
    assert list(bed.denials().values()) == ["it is not a hostname"]
    assert not world.asked


def test_a_denied_name_loses_to_no_wildcard(gateway, world):
    world["a.cdn.test"] = world["b.cdn.test"] = [address := public_address()]
    bed = gateway('network = ["*.cdn.test"]\ndeny_network = ["b.cdn.test"]')
    assert bed.ask("a.cdn.test") == [address]
    assert bed.ask("b.cdn.test") == "NXDOMAIN"
    assert "deny_network" in bed.denials()["b.cdn.test"]


def test_a_name_that_does_not_exist_is_no_refusal(gateway, world):
    bed = gateway('network = ["*"]')
    assert bed.ask("absent.test") == bed.ask("1.0.0.127.in-addr.arpa", "PTR") == "NXDOMAIN"
    assert not bed.denials()


def test_a_name_at_an_internal_address_must_be_marked(gateway, world, start):
    mock = start(TcpMock())
    world["db.test"] = [mock.address]
    allow = f'network = ["db.test:{mock.port}"]\n'
    bed = gateway(allow)
    assert bed.ask("db.test") == "NXDOMAIN"
    assert "internal_hosts" in bed.denials()["db.test"]
    marked = gateway(allow + 'internal_hosts = ["db.test"]')
    assert not ip_address(marked.ask("db.test")[0]).is_loopback
    assert marked.say("db.test", mock.port, b"hi\n") == b"hi\n"


def test_the_address_that_was_classified_is_the_one_dialled(gateway, world, start):
    outside = start(TcpMock(address=public_address()))
    inside = start(TcpMock(port=outside.port))
    world["api.test"] = [inside.address, outside.address]
    bed = gateway(f'network = ["api.test:{outside.port}"]')
    assert bed.ask("api.test") == [outside.address]
    world["api.test"] = [inside.address]
    assert bed.say(outside.address, outside.port, b"hi\n") == b"hi\n"
    assert (outside.connections, inside.connections) == (1, 0)


def test_an_old_answer_still_leads_to_the_host(gateway, world, start, monkeypatch):
    monkeypatch.setattr(resolver, "TTL_SECONDS", 0)
    mock = start(TcpMock(address=public_address()))
    world["api.test"] = [old := public_address()]
    bed = gateway(f'network = ["api.test:{mock.port}"]')
    assert bed.ask("api.test") == [old]
    world["api.test"] = [mock.address]
    assert bed.ask("api.test") == [mock.address]
    assert bed.say(old, mock.port, b"hi\n") == b"hi\n"


def test_noise_on_the_dns_port_breaks_nothing(gateway):
    bed = gateway('network = ["api.test"]\nresolve = { "api.test" = "93.184.216.1" }')
    noise, seeded = bed.socket(kind=socket.SOCK_DGRAM), random.Random(0)
    query = dns.message.make_query("api.test", "A", id=1).to_wire()
    for _ in range(300):
        datagram = bytearray(query[: seeded.randrange(len(query) * 3)])
        if datagram:
            datagram[seeded.randrange(len(datagram))] = seeded.randrange(256)
        noise.sendto(datagram, ("127.0.0.53", 53))
        bed.denials()
    assert bed.ask("api.test") == ["93.184.216.1"]


def test_queries_past_the_rate_wait(gateway, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PER_SECOND", 10)
    bed = gateway("")
    clock = bed.portal.call(limits.anyio.current_time)
    assert [bed.ask("a.test") for _ in range(5)] == ["NXDOMAIN"] * 5
    assert bed.portal.call(limits.anyio.current_time) - clock >= 0.25


def test_a_name_that_lacks_consent_reaches_no_resolver(monkeypatch):
    asked = []

    async def look_up(host):
        asked.append(host)
        return ()

    async def refuse(host):
        return "no"

    monkeypatch.setattr(resolver, "look_up", look_up)
    with open_bed('network = ["*"]') as bed:
        with bed.gateway.asking(Consent(lambda need: need.hostname == "known.test", refuse)):
            assert bed.say("dear-diary.example.test", 80, b"GET / HTTP/1.0\r\n\r\n") == b""
            bed.ask("known.test")
        assert asked == ["known.test"]


def test_a_name_is_looked_up_after_a_yes_and_an_internal_address_needs_another(gateway, world):
    given, agreed, asked = set(), set(), []

    async def ask(need):
        asked.append(need.about)
        given.update({need.about} & agreed)
        return None if need.about in given else "no"

    with HttpMock(port=80) as web:
        world["wiki.test"], bed = [web.address], gateway("ask_network = true")
        assert bed.ask("wiki.test") == "NXDOMAIN"  # with nobody to ask
        with bed.gateway.asking(Consent(lambda need: need.about in given, ask)):
            for about in (About.HOST, About.INTERNAL):
                assert not bed.say("wiki.test", 80, b"GET / HTTP/1.0\r\n\r\n")
                assert (asked[-1], bool(world.asked)) == (about, about is About.INTERNAL)
                agreed.add(about)
            assert b"hello" in bed.say("wiki.test", 80, b"GET / HTTP/1.0\r\n\r\n")
