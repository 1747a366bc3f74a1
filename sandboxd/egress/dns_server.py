"""A sandbox's DNS server. It answers for allowed names and forwards no query."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import dns.exception
import dns.message
import dns.rrset
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from sandboxd.base.report import Denials
from sandboxd.egress.refusal import Refusal
from sandboxd.egress.resolver import TTL_SECONDS, Resolver
from sandboxd.parsing.addresses import Address, parse_address
from sandboxd.parsing.hostnames import canonical_hostname
from sandboxd.policy.network import NetworkPolicy

_VERSIONS = {RdataType.A: 4, RdataType.AAAA: 6}


class DnsQuery:
    """One query. Raises ValueError for a datagram that is not one."""

    def __init__(self, server: socket.socket, datagram: bytes, sender: Any) -> None:
        if datagram[4:6] != b"\0\1":  # before parsing, which is slow for many questions
            raise ValueError("a query has one question")
        try:
            query = dns.message.from_wire(datagram, question_only=True)
            self._response = dns.message.make_response(query, recursion_available=True)
        except dns.exception.DNSException as error:
            raise ValueError(error) from None
        (self._question,) = query.question
        self._server, self._sender = server, sender
        # A dot or an odd byte inside a label comes out escaped, and so is no valid name.
        self.name = self._question.name.to_text(omit_final_dot=True).lower()
        self.is_for_ipv6 = self._question.rdtype == RdataType.AAAA

    def admit(self, policy: NetworkPolicy) -> bool:
        """Checks the name, and answers if no lookup is needed. True if one is. Raises Refusal."""
        if self._question.rdtype == RdataType.PTR or parse_address(self.name):
            self.reply(Rcode.NXDOMAIN)
            return False
        try:
            verdict = policy.decide(canonical_hostname(self.name))
        except ValueError:
            raise Refusal(self.name, "it is not a hostname") from None
        if not verdict.allowed:
            raise Refusal(self.name, verdict.reason)
        if self._question.rdtype not in _VERSIONS:
            self.reply(Rcode.NOERROR)
        return self._question.rdtype in _VERSIONS

    async def answer(self, resolver: Resolver, denials: Denials, *, resolve: bool) -> None:
        try:
            addresses = (
                await resolver.resolve(self.name)
                if resolve
                else resolver.synthetic_address(self.name)
            )
        except Refusal as refusal:
            if not self.is_for_ipv6:
                refusal.record(denials)
            self.reply(Rcode.NXDOMAIN)
        except OSError as error:
            self.reply(Rcode.SERVFAIL if error.errno == socket.EAI_AGAIN else Rcode.NXDOMAIN)
        else:
            version = _VERSIONS[self._question.rdtype]
            self.reply(Rcode.NOERROR, (a for a in addresses if a.version == version))

    def reply(self, code: Rcode = Rcode.NXDOMAIN, addresses: Iterable[Address] = ()) -> None:
        self._response.set_rcode(code)
        if texts := list(map(str, addresses)):
            name, kind = self._question.name, self._question.rdtype
            self._response.answer.append(
                dns.rrset.from_text_list(name, TTL_SECONDS, "IN", kind, texts)
            )
        with suppress(OSError, dns.exception.TooBig):
            self._server.sendmsg([self._response.to_wire(want_shuffle=False)], [], 0, self._sender)
