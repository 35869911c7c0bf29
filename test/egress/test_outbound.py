"""The address policy and the checks' client. Addresses that are not loopback are only judged, never used."""

import gzip
import socket
import threading
from dataclasses import replace
from ipaddress import IPv6Address
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from stdiobox.egress.addresses import Blocked, bypasses_proxy, is_public, parse_url
from stdiobox.egress.client import MAX_FETCHED_BYTES, fetch
from stdiobox.egress.outbound import LOOKUPS_AN_OWNER, Outbound, Unreachable, UrlRefused
from stdiobox.egress.shield import open_shield
from stdiobox.secret import Secret
from stdiobox.settings import ConfigError, Settings
from support.shielded import account_of, provider_of, resolver, spawner_facts
from support.waiting import free_port
from support.web_vendor import CompanyProxy, Vendor, write_ca

PUBLIC = "93.184.215.14"
NOT_PUBLIC = (
    "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.9 100.64.0.1 198.18.0.1 192.0.0.9 224.0.0.1"
    " 255.255.255.255 :: ::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::10.0.0.1 2001::1 2001:db8::1 64:ff9b:1::1"
)


@pytest.fixture
def settings(tmp_path):
    return Settings(allow_private_urls=True, ca_file=write_ca(tmp_path))


def get(outbound, url, headers=(), seconds=60):
    return fetch(outbound, "GET", url, headers, timeout_seconds=seconds)


def test_only_public_addresses_are_public():
    assert [each for each in NOT_PUBLIC.split() if is_public(each)] == []
    assert is_public(PUBLIC) and is_public("2606:2800:21f::1")


@given(st.ip_addresses(v=4))
def test_ipv4_inside_ipv6_is_judged_as_itself(address):
    sixtofour = IPv6Address(b"\x20\x02" + address.packed + bytes(10))
    for carrier in (f"::ffff:{address}", f"64:ff9b::{address}", str(sixtofour)):
        assert is_public(carrier) == is_public(str(address))


@pytest.mark.parametrize(
    "url",
    [
        *("", "api.test", "ftp://api.test", "http://api.test", "https://", "https://[::1", "https://a..test"),
        *("https://ann:pw@api.test", "https://api.test:0", "https://api.test:99999", "https://api.test/a b"),
        *("https://api.test\\@other.test", "https://api.test/\r\nX: 1", "https://127.0.0.1", "https://[::1]"),
        *(
            "https://127.1",
            "https://0x7f000001",
            "https://2130706433",
            "https://0177.0.0.1",
            "https://①②⑦.0.0.1",
        ),
    ],
)
def test_a_url_outside_the_rules_is_refused(url):
    with pytest.raises(UrlRefused):
        Outbound(Settings()).check_url(url)


def test_the_host_must_match_both_lists():
    outbound = Outbound(Settings(allowed_url_hosts=("*.test",)))
    assert outbound.check_url("https://A.Acme.test./é", ["*.acme.test"]).target == "/%C3%A9"
    with pytest.raises(UrlRefused, match=r"\*\.acme\.test"):
        outbound.check_url("https://acme.test.other.test", ["*.acme.test"])
    with pytest.raises(UrlRefused, match="BOX_ALLOWED_URL_HOSTS"):
        outbound.check_url("https://acme.invalid")


async def test_every_address_of_a_name_must_be_public():
    outbound = Outbound(Settings(), resolver(good=[PUBLIC], mixed=[PUBLIC, "::ffff:10.0.0.1"]))
    await outbound.vet("https://good.test")
    await outbound.vet("https://unknown.test")
    with pytest.raises(UrlRefused, match="BOX_ALLOW_PRIVATE_URLS"):
        await outbound.vet("https://mixed.test")


async def test_the_name_is_resolved_once_and_kept_for_host_and_tls(settings):
    resolve = resolver(api=["127.0.0.1"])
    with Vendor(names=["api.test"]) as vendor:
        reply = await get(Outbound(settings, resolve), f"https://api.test:{vendor.port}/me", {"X-Key": "é"})
    assert (reply.status, reply.body, resolve.asked) == (200, b"{}", ["api.test"])
    assert vendor.seen[0].headers["Host"] == f"api.test:{vendor.port}"


async def test_a_redirect_is_not_followed_and_a_body_is_bounded(settings, vendor):
    outbound = Outbound(settings)
    for body, more in (
        (bytes(3_000_000), {}),
        (gzip.compress(bytes(3_000_000)), {"Content-Encoding": "gzip"}),
    ):
        vendor.answer = lambda exchange, b=body, m=more: exchange.reply(b, 302, {"Location": "/next", **m})
        reply = await get(outbound, vendor.url)
        assert (reply.status, reply.body) == (302, bytes(MAX_FETCHED_BYTES))
    assert len(vendor.seen) == 2


async def test_each_transport_fault_is_unreachable_with_its_cause(settings, vendor):
    vendor.answer = lambda exchange: exchange.wait_for_hang_up()
    outbound = Outbound(settings, resolver())
    with pytest.raises(Unreachable, match="does not resolve"):
        await get(outbound, "https://unknown.test")
    with pytest.raises(Unreachable, match="refused"):
        await get(outbound, f"https://127.0.0.1:{free_port()}")
    with pytest.raises(Unreachable, match="did not answer"):
        await get(outbound, vendor.url, seconds=0.1)
    with pytest.raises(Unreachable, match="BOX_CA_FILE"):
        await get(Outbound(replace(settings, ca_file=None)), vendor.url)


@pytest.mark.parametrize("stalls", [False, True], ids=["cut", "stalled"])
async def test_the_status_stands_when_the_body_fails(settings, vendor, mock_clock, stalls):
    def answer(exchange):
        # Time starts only now, so that a slow handshake cannot use it up.
        mock_clock.rate = 1
        exchange.reply(b"short", 401, {"Content-Length": 50})
        exchange.close_connection = True
        if stalls:
            exchange.wait_for_hang_up()

    vendor.answer = answer
    reply = await get(Outbound(settings), vendor.url, seconds=2)
    assert (reply.status, reply.body) == (401, b"")


async def test_a_value_cannot_add_a_header(settings, vendor):
    with pytest.raises(UrlRefused) as refusal:
        await get(Outbound(settings), vendor.url, {"X-Key": "hunter2\r\nX-Other: 1"})
    assert "hunter2" not in str(refusal.value) and vendor.connections == 0


async def test_behind_a_company_proxy_the_address_rule_holds_for_names_that_resolve(settings):
    with Vendor(names=["api.test"]) as vendor, CompanyProxy(vendor.port) as company:
        proxied = replace(
            settings, allow_private_urls=False, https_proxy=Secret(f"http://127.0.0.1:{company.port}")
        )
        outbound = Outbound(proxied, resolver(inside=["127.0.0.1"]))
        assert (await get(outbound, "https://api.test")).status == 200
        with pytest.raises(UrlRefused):
            await get(outbound, "https://inside.test")
        company.status = 407
        with pytest.raises(Unreachable, match="BOX_HTTPS_PROXY answered HTTP 407"):
            await get(outbound, "https://api.test")
    assert company.asked == [("api.test:443", None)] * 2


def test_no_proxy_lists_domains_ports_and_networks():
    entries = ("corp.test", ".lab.test", "one.test:8443", "10.0.0.0/8")
    direct = ["corp.test", "a.corp.test", "a.lab.test", "one.test:8443", "10.2.3.4"]
    hosts = [*direct, "notcorp.test", "one.test", "11.0.0.1"]
    assert [host for host in hosts if bypasses_proxy(parse_url(f"https://{host}").origin, entries)] == direct


def test_a_ca_file_without_certificates_is_a_config_error(tmp_path):
    (tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(ConfigError, match="BOX_CA_FILE"):
        Outbound(Settings(ca_file=tmp_path / "ca.pem"))


async def test_a_child_whose_names_resolve_slowly_takes_nobody_elses_threads(tmp_path, monkeypatch):
    def no_address(host, *_, **__):
        asked.append(host)
        if host == b"slow.test":
            answered.wait(20)
        raise socket.gaierror

    async def reach(relay, host):
        with pytest.raises(Blocked, match="does not resolve"):
            await relay.tunnel(SimpleNamespace(origin=parse_url(f"https://{host}").origin))

    monkeypatch.setattr(socket, "getaddrinfo", no_address)
    asked, answered, account = [], threading.Event(), account_of({"TOKEN": "a-token"})
    async with (
        open_shield(Settings(), spawner_facts(tmp_path), print) as shield,
        shield.relay(provider_of(None, account), account) as greedy,
        shield.relay(provider_of(None, account), account) as quiet,
        trio.open_nursery() as connections,
    ):
        for _ in range(128):
            connections.start_soon(reach, greedy, "slow.test")
        await trio.testing.wait_all_tasks_blocked()
        await reach(quiet, "quick.test")
        so_far = list(asked)
        answered.set()
    assert b"quick.test" in so_far and so_far.count(b"slow.test") <= LOOKUPS_AN_OWNER
