"""The rules, as pure functions. Nothing here opens a socket."""

from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.errors import InvalidInput
from plugbox.gate.policy.addresses import classify
from plugbox.gate.policy.hosts import canonical_host, literal, origin_of, parse_entry
from plugbox.gate.policy.rules import Policy
from plugbox.gate.policy.upstream import choose_upstream
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.settings import Network

PUBLIC = "93.184.216.34"
KINDS = {
    "public": f"{PUBLIC} 1.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 2606:4700::1 "
    f"::ffff:{PUBLIC} 64:ff9b::{PUBLIC}",
    "loopback": "127.0.0.1 127.255.255.254 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::1",
    "private": "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.255.255 198.18.0.1 fc00::1 "
    "fd12::1 fec0::1 ::ffff:10.0.0.1 2002:c0a8:101::",
    "link-local": "169.254.169.254 169.254.170.2 fe80::1 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 "
    "64:ff9b::169.254.169.254",
    "reserved": "0.1.2.3 192.0.0.1 192.0.2.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 ff02::1 "
    "::127.0.0.1 ::ffff:0:127.0.0.1 64:ff9b:1::1 2001::1 2001:db8::1 100::1 5f00::1",
}


def verdict(host, port=443, address=PUBLIC, *, allow=(), policy="public", request=None):
    rules, host = Policy(Network(policy=policy, allow_hosts=allow), request), canonical_host(host)
    address = literal(host) or ip_address(address)
    refusal = rules.judge_host(host, port) or rules.judge_address(host, port, address, classify(address))
    return refusal.fix if refusal else "allowed"


@pytest.mark.parametrize("kind", KINDS)
def test_addresses_are_classified(kind):
    assert {text: classify(ip_address(text)) for text in KINDS[kind].split()} == dict.fromkeys(
        KINDS[kind].split(), kind
    )


@given(st.ip_addresses(v=4))
def test_an_ipv4_address_is_the_same_in_every_spelling_and_wrapping(address):
    number, (a, b, c, d) = int(address), address.packed
    spellings = (str(number), hex(number), f"0{a:o}.0x{b:x}.{c}.{d}.", f"{a}.{number % 2**24}", f"[::FFFF:{address}]")
    assert set(map(canonical_host, spellings)) == {str(address)}
    wrapped = (f"::ffff:{address}", f"64:ff9b::{address}", 0x2002 << 112 | number << 80 | 1)
    assert {classify(IPv6Address(each)) for each in wrapped} == {classify(address)}


@given(st.ip_addresses())
def test_nothing_is_public_that_python_calls_private(address):
    if classify(address) == "public" and (isinstance(address, IPv4Address) or address.exploded[0] in "23"):
        assert address.is_global or address.sixtofour


@pytest.mark.parametrize(
    "text",
    [
        "",
        ".",
        "a..b",
        "a b",
        "127.0.0.1 x",
        "1.2.3.4.5",
        "256.0.0.1",
        "x.1",
        "a\0b",
        "a\nb",
        "fe80::1%lo",
        "a@b",
        "[::1",
    ],
)
def test_a_malformed_host_is_rejected(text):
    with pytest.raises(ValueError):
        canonical_host(text)


def test_names_have_one_spelling():
    assert canonical_host("Bücher.Example.") == "xn--bcher-kva.example"
    assert canonical_host("１２７。０。０。１") == "127.0.0.1"
    assert str(origin_of("HTTPS://user@Example.com:443/x")) == "https://example.com"


@given(st.text("0123456789abx.:[]/*%@ ü\n-", max_size=20))
def test_any_text_is_an_entry_or_a_clear_error(text):
    try:
        entry = parse_entry(text)
    except InvalidInput as error:
        assert "HOST:PORT" in error.message
    else:
        assert parse_entry(str(entry.host)).host == entry.host


@pytest.mark.parametrize(
    "text", ["*", "*.", "a.*.b", "https://a.b", "a.b/x", "a.b:0", "a.b:65536", "10.0.0.1/8", "*.1"]
)
def test_a_malformed_entry_is_rejected(text):
    with pytest.raises(InvalidInput):
        parse_entry(text)


@pytest.mark.parametrize("kind", ["loopback", "private", "link-local", "reserved"])
def test_by_default_only_public_addresses_pass_and_the_named_flag_opens_each_other(kind):
    assert verdict("example.com") == "allowed"
    for address in KINDS[kind].split():
        resolved = canonical_host(address)
        for host in ("example.com", address):
            flag, entry = verdict(host, 8000, resolved).removesuffix(".").split()[1:]
            assert flag == "--allow-host"
            assert verdict(host, 8000, resolved, allow=(entry,)) == "allowed"
            assert verdict(host, 8001, resolved, allow=(entry,)) != "allowed"


@pytest.mark.parametrize(
    ("entry", "host", "port", "allowed"),
    [
        ("example.com", "EXAMPLE.com.", 8443, True),
        ("example.com", "api.example.com", 443, False),
        ("*.example.com", "a.b.example.com", 443, True),
        ("*.example.com", "example.com", 443, False),
        ("*.example.com", "badexample.com", 443, False),
        ("example.com:443", "example.com", 80, False),
        ("example.com", PUBLIC, 443, False),
        (PUBLIC, "example.com", 443, False),
        ("10.0.0.0/8:5432", "10.1.2.3", 5432, True),
        ("[fd12::]/16:80", "fd12::5", 80, True),
        ("localhost:8000", "127.0.0.1", 8000, True),
        ("localhost:8000", "::1", 8000, True),
        ("localhost:8000", "127.0.0.2", 8000, False),
    ],
)
def test_an_allowlist_passes_only_its_entries(entry, host, port, allowed):
    assert (verdict(host, port, allow=(entry,), policy="allowlist") == "allowed") is allowed


@pytest.mark.parametrize(
    ("entries", "host", "address", "allowed"),
    [
        ("git.example.com", "git.example.com", "10.0.0.1", True),
        ("git.example.com", "git.example.com", "127.0.0.1", False),
        ("git.example.com:443", "git.example.com", "127.0.0.1", True),
        ("git.example.com:443", "git.example.com", "169.254.169.254", False),
        ("*.example.com", "git.example.com", "10.0.0.1", False),
        ("*.example.com 10.0.0.0/8", "git.example.com", "10.0.0.1", True),
        ("*.corp.internal", "git.corp.internal", "10.0.0.1", True),
        ("*.internal", "metadata.google.internal", "169.254.169.254", False),
    ],
)
def test_the_owner_of_an_allowed_name_cannot_point_it_just_anywhere(entries, host, address, allowed):
    assert (verdict(host, 443, address, allow=tuple(entries.split()), policy="allowlist") == "allowed") is allowed


def test_none_means_none():
    assert "--network allowlist" in verdict("example.com", allow=("example.com",), policy="none")


ENTRIES = st.lists(st.sampled_from(["a.example", "*.example", "b.example:80", "localhost", "0.0.0.0/0"])).map(tuple)
POLICIES = st.sampled_from(["public", "allowlist", "none"])
HOSTS = st.sampled_from(["a.example", "b.example", "localhost", "10.0.0.1"])


@given(POLICIES, ENTRIES, POLICIES, ENTRIES, HOSTS, st.sampled_from([PUBLIC, "10.0.0.1", "127.0.0.1"]))
def test_a_configuration_never_widens_the_policy(policy, allow, narrowed, requested, host, address):
    if verdict(host, 80, address, allow=allow, policy=policy, request=NetworkRequest(narrowed, requested)) == "allowed":
        assert narrowed != "none"
        assert verdict(host, 80, address, allow=allow, policy=policy) == "allowed"


def test_the_upstream_proxy_is_chosen_as_curl_would():
    environ = {"https_proxy": "secure:1", "ALL_PROXY": "http://any:2", "NO_PROXY": ".corp.example, 10.0.0.0/8,???"}

    def chosen(host, tls=True, **network):
        upstream = choose_upstream(Network(**network), environ, host, tls)
        return upstream and upstream.url

    assert (chosen("example.com"), chosen("example.com", False)) == ("http://secure:1", "http://any:2")
    assert {chosen(host) for host in ("corp.example", "a.corp.example", "10.1.1.1", "localhost", "::1")} == {None}
    assert chosen("notcorp.example")
    assert (chosen("example.com", proxy=""), chosen("example.com", proxy="http://own:3")) == (None, "http://own:3")
    with pytest.raises(InvalidInput) as raised:
        chosen("example.com", proxy="socks5://me:hunter22@proxy:1080")
    assert "hunter22" not in raised.value.message
