"""Answers the sandbox's DNS queries. No query is ever passed on, so none can carry data past the policy."""

from collections.abc import Awaitable, Callable

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from plugbox.errors import PlugboxError
from plugbox.gate.policy.hosts import canonical_host, literal


async def answer(datagram: bytes, address_for: Callable[[str], Awaitable[str]]) -> bytes | None:
    try:
        query = dns.message.from_wire(datagram, question_only=True)
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        return None
    question = query.question[0]
    # Any other type gets an empty answer, on which a program that asked for IPv6 settles for IPv4.
    if (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A):
        try:
            name = canonical_host(question.name.to_text())
            if literal(name) is not None:
                raise ValueError("an address is no name")
            # With no time to live, a program looks the name up before each connection.
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", await address_for(name)))
        except (ValueError, PlugboxError):
            reply.set_rcode(dns.rcode.NXDOMAIN)
    return reply.to_wire()
