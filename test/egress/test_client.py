from contextlib import aclosing

import trio

from stdiobox.egress.addresses import parse_url
from stdiobox.egress.client import HttpClient, Request, fetch
from stdiobox.egress.outbound import Outbound
from stdiobox.egress.policy import Policy
from stdiobox.egress.relay import Relay
from stdiobox.provider.descriptor import Egress, SwapRule
from stdiobox.secret import Secret
from stdiobox.settings import Settings
from support.shielded import account_of
from support.web_vendor import Vendor, write_ca


def outbound(home):
    return Outbound(Settings(allow_private_urls=True, ca_file=write_ca(home)))


async def test_a_body_is_sent_and_the_replys_headers_come_back(tmp_path):
    with Vendor(lambda exchange: exchange.reply(exchange.seen.body[::-1], headers={"X-A": "b"})) as vendor:
        reply = await fetch(outbound(tmp_path), "POST", vendor.url, {}, b"abc", timeout_seconds=60)
    assert (reply.status, reply.body) == (200, b"cba") and (b"X-A", b"b") in reply.headers


async def test_a_cancelled_client_closes_every_connection_that_it_kept(tmp_path):
    client, sockets = HttpClient(outbound(tmp_path), 60), []

    async def nested(request, depth):
        async with client.send(request) as response:
            sockets.append(response.channel.stream.transport_stream.socket)
            while not (response.read_ready() or response.ended):
                await response.channel.receive()
            if depth:
                await nested(request, depth - 1)

    with Vendor(lambda exchange: exchange.reply(b"")) as vendor, trio.CancelScope() as scope:
        async with aclosing(client):
            await nested(Request(b"GET", parse_url(vendor.url).origin, b"/", []), 4)
            assert [each.fileno() >= 0 for each in sockets] == [True] * 5
            scope.cancel()
    assert [each.fileno() for each in sockets] == [-1] * 5


async def test_a_replaced_secret_is_sent_at_once_and_both_are_scrubbed_and_masked(tmp_path):
    with Vendor(lambda exchange: exchange.reply(b"old-secret new-secret")) as vendor:
        account = account_of({"URL": vendor.url, "TOKEN": "old-secret"})
        policy, mask = Policy(Egress(swap=(SwapRule("TOKEN", "{URL}"),)), account), account.keyring.mask()
        placeholder = policy.values["TOKEN"].encode()
        request = Request(b"GET", parse_url(vendor.url).origin, b"/", [(b"Authorization", placeholder)])
        assert mask.text("old-secret new-secret") == "*** new-secret"
        account.keyring.replace("TOKEN", Secret("new-secret"))
        async with (
            aclosing(Relay(policy, HttpClient(outbound(tmp_path), 60))) as relay,
            relay.forward(request) as reply,
        ):
            assert await reply.read_all(1000) == placeholder + b" " + placeholder
    assert vendor.seen[0].headers["Authorization"] == "new-secret"
    assert mask.text("old-secret new-secret") == "*** ***"
