"""Whatever bytes a child sends, the proxy refuses or forwards, and the secret keeps to its one header."""

import re
import socket
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from stdiobox.provider.descriptor import Egress, SwapRule
from support import trying_child
from support.shielded import TOKEN, account_of, shielded
from support.web_vendor import Vendor

noise = st.text(st.characters(max_codepoint=255), max_size=12)


def mostly(*usual):
    return st.one_of(*[st.sampled_from(usual)] * 7, noise)


headers = st.tuples(
    mostly("Host", "Authorization", "Content-Length", "Transfer-Encoding", "Connection", "Upgrade", "Expect"),
    mostly(
        "$AT",
        "Bearer $PH",
        "Basic ====",
        "Basic YTpi",
        "$PH",
        "0",
        "5",
        "chunked",
        "close",
        "websocket",
        "100-continue",
    ),
).map(lambda pair: "{}: {}\r\n".format(*pair))
requests = st.builds(
    "{} {}{} {}\r\nHost: $AT\r\nProxy-Authorization: $LOGIN\r\n{}{}\r\n{}".format,
    mostly("GET", "POST", "HEAD", "CONNECT", "OPTIONS"),
    mostly("http://$AT", "http://$AT", "$AT", "", "https://$AT", "http://[::1", "http://x@$AT", "*"),
    mostly("/api", "/api/x?y", "", "/api/..", "/%", "/api/#"),
    mostly("HTTP/1.1", "HTTP/1.0", "HTTP/2.0"),
    st.sampled_from(["", "Authorization: Bearer $PH\r\n"]),
    st.lists(headers, max_size=2).map("".join),
    mostly("", "", "hello", "2\r\nhi\r\n0\r\n\r\n"),
)
CONNECT = "CONNECT $AT HTTP/1.0\r\nProxy-Authorization: $LOGIN\r\n\r\n"
LAST = "\r\n\r\n\x00"


def test_no_bytes_crash_the_proxy_or_move_the_secret(tmp_path, capfd):
    egress = Egress(swap=(SwapRule("TOKEN", "{URL}/api"),))
    with (
        Vendor(lambda exchange: exchange.reply(exchange.seen.text().encode()), names=()) as vendor,
        shielded(
            tmp_path, egress, account_of({"URL": vendor.url, "TOKEN": TOKEN}), allow_http_urls=True
        ) as shield,
    ):
        words = {"$AT": f"127.0.0.1:{vendor.port}", "$PH": shield.values["TOKEN"]}
        words["$LOGIN"] = trying_child.proxy_login(shield.env)

        @given(st.sampled_from(["", CONNECT]), st.lists(requests | noise, max_size=3))
        def send(opening, parts):
            text = re.sub(r"\$(AT|PH|LOGIN)", lambda word: words[word[0]], "".join([opening, *parts, LAST]))
            received = b""
            with socket.create_connection(("127.0.0.1", shield.port), 60) as connection, suppress(OSError):
                connection.sendall(text.encode("latin-1"))
                # The proxy takes the end of input for a hang-up, so first give it time to answer.
                connection.settimeout(0.05)
                while data := connection.recv(65536):
                    received += data
            assert TOKEN.encode() not in received

        send()
        assert shield.request(vendor.url)["status"] == 200
    assert "egress_connection_failed" not in capfd.readouterr().err
    for seen in vendor.seen:
        assert seen.target.startswith("/api")
        assert seen.text().count(TOKEN) == (seen.headers["Authorization"] or "").count(TOKEN)
