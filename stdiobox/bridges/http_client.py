"""The client side of MCP over HTTP: both eras, JSON and SSE, sessions, and redirects within the origin."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from urllib.parse import quote, urljoin, urlsplit

import h11

from stdiobox import __version__
from stdiobox.bridges import http_messages
from stdiobox.bridges.http_connection import CancelHandle, Connection, HttpFault, Pool, origin_of
from stdiobox.bridges.http_messages import Message, Mirrored, NotAMessage
from stdiobox.bridges.http_settings import Remote
from stdiobox.bridges.stdio import READ_BYTES, Write
from stdiobox.wire import sse, vocabulary

MAX_REDIRECTS = 5
MAX_IDLE_RESUMES = 5
RESUME_SECONDS = 1
# The bounds of what a server may ask for in place of that.
MIN_RESUME_SECONDS = 0.05
MAX_RESUME_SECONDS = 3600
MAX_TOOL_PAGES = 1000
OLD_TRANSPORT_SECONDS = 5
QUOTED_CHARS = 300

_REDIRECTS = (301, 302, 307, 308)
_NOT_FOR_POST = (200, 202, 400, 404, 405, 406, 415, 501)
_INITIALIZED = http_messages.parse(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
_ABOUT_THE_SESSION = re.compile(rb"(?i)session|not initiali[sz]ed")


@dataclass(frozen=True)
class _Session:
    """What a handshake settled. `opening` is its `initialize`, kept to open the next one."""

    opening: Message | None = None
    version: str | None = None
    id: str | None = None

    def headers(self) -> dict[str, str]:
        named = {"MCP-Protocol-Version": self.version, "Mcp-Session-Id": self.id}
        return {name: value for name, value in named.items() if value}


class _SessionGone(HttpFault):
    pass


class _Refused(HttpFault):
    """An HTTP error, and the JSON-RPC answer in its body if there is one."""

    def __init__(self, text: str, status: int, body: bytes, answer: Message | None) -> None:
        super().__init__(text)
        self.status = status
        self.blames_session = bool(_ABOUT_THE_SESSION.search(body[: QUOTED_CHARS * 4]))
        self.answer = answer


@dataclass
class _Place:
    """How far a stream has come, and how long its server wants us to wait before we ask for more."""

    last_event: str | None = None
    wait_seconds: float = RESUME_SECONDS


@dataclass(frozen=True)
class _Reply:
    head: h11.Response
    connection: Connection

    def header(self, name: bytes) -> str:
        return next((value.decode("latin-1") for key, value in self.head.headers if key == name), "")

    @property
    def is_stream(self) -> bool:
        return self.head.status_code == 200 and self.header(b"content-type").lower().startswith("text/event-")


class Client:
    """Each `send` blocks for its own exchange, and many threads may send at once."""

    def __init__(self, remote: Remote, deliver: Write) -> None:
        self._remote = remote
        self._deliver = deliver
        self._pool = Pool(remote.url, remote.proxy)
        self._session = _Session()
        self._renewing = threading.Lock()
        self._mirrored: dict[str, Mirrored] = {}
        self._own_ids = count(1)

    def send(self, message: Message, line: CancelHandle) -> Message | None:
        """Deliver all that the server says on the way, and return a request's answer. Raises HttpFault."""
        try:
            if message.stateless_version is not None:
                return self._send_stateless(message, line)
            if message.method == "initialize" and message.is_request:
                answer, session = self._handshake(message, line)
                self._session = session or self._session
                return answer
            return self._send_in_session(message, line)
        except _Refused as refused:
            if refused.answer is None:
                raise
            return refused.answer

    def end_session(self, line: CancelHandle) -> None:
        if self._session.id:
            with suppress(HttpFault), self._request("DELETE", self._session.headers(), b"", line):
                pass

    def _send_stateless(self, message: Message, line: CancelHandle) -> Message | None:
        # Only a tool's schema says which of its arguments go into headers, and a client need not list first.
        name = message.at("params", "name")
        is_call = message.method == "tools/call" and isinstance(name, str)
        if is_call and name not in self._mirrored and message.at("params", "arguments"):
            self._list_tools(message, line)
        headers = http_messages.stateless_headers(message, self._mirrored)
        try:
            answer = self._post(message, headers, line)[0]
        except _Refused as refused:
            code = refused.answer and refused.answer.at("error", "code")
            if not is_call or code != vocabulary.HEADER_MISMATCH:
                raise
            # The call was not run, and the tool may have changed since it was listed.
            self._list_tools(message, line)
            if headers == (headers := http_messages.stateless_headers(message, self._mirrored)):
                raise
            answer = self._post(message, headers, line)[0]
        if answer is not None and message.method == "tools/list":
            self._mirrored.update(http_messages.mirrored_arguments(answer))
        return answer

    def _list_tools(self, call: Message, line: CancelHandle) -> None:
        """Up to the page that has the call's tool. If that fails, the call shows whether it matters."""
        envelope = call.at("params", "_meta").items()
        params = {"_meta": {key: value for key, value in envelope if key.startswith(vocabulary.RESERVED)}}
        with suppress(HttpFault):
            for _ in range(MAX_TOOL_PAGES):
                page = self._send_stateless(self._own_request("tools/list", params), line)
                cursor = page and page.at("result", "nextCursor")
                found = page and call.at("params", "name") in http_messages.mirrored_arguments(page)
                if found or not cursor or cursor == params.get("cursor"):
                    return
                params["cursor"] = cursor

    def _send_in_session(self, message: Message, line: CancelHandle) -> Message | None:
        session = self._session
        try:
            return self._post(message, session.headers(), line)[0]
        except _SessionGone:
            # A 404 means that the server did not act on it.
            pass
        except _Refused as refused:
            # Many servers say 400 instead, which may mean anything else too.
            if refused.status != 400 or not message.is_request or not self._is_forgotten(session, line):
                raise
            if not refused.blames_session and message.method == "tools/call":
                # Nothing says that it did not run, so only the next call gains from the new session.
                with suppress(HttpFault):
                    self._renewed(session, line)
                raise
        # Only a request still makes sense afterwards.
        if not message.is_request:
            return None
        return self._post(message, self._renewed(session, line).headers(), line)[0]

    def _is_forgotten(self, session: _Session, line: CancelHandle) -> bool:
        if not session.id:
            return False
        try:
            self._post(self._own_request("ping", {}), session.headers(), line)
        except _Refused as refused:
            code = refused.answer and refused.answer.at("error", "code")
            return refused.status == 400 and code != vocabulary.METHOD_NOT_FOUND
        except HttpFault as fault:
            return isinstance(fault, _SessionGone)
        return False

    def _own_request(self, method: str, params: object) -> Message:
        request = {
            "jsonrpc": "2.0",
            "id": f"bridge-{next(self._own_ids)}",
            "method": method,
            "params": params,
        }
        return http_messages.parse(json.dumps(request, default=str).encode())

    def _has_old_transport(self) -> bool:
        """Such a server takes no POST here, and begins the stream of a GET with the event `endpoint`."""
        timer = threading.Timer(OLD_TRANSPORT_SECONDS, (line := CancelHandle()).hang_up)
        timer.start()
        try:
            with self._request("GET", {}, b"", line) as reply:
                parser = sse.EventParser(READ_BYTES)
                chunks = reply.connection.body() if reply.is_stream else ()
                first = next((event for chunk in chunks for event in parser.feed(chunk)), None)
                return first is not None and first.name == "endpoint"
        except (HttpFault, sse.EventTooLarge):
            return False
        finally:
            timer.cancel()

    def _old_transport(self) -> HttpFault:
        return HttpFault(
            f"At this URL {self._pool.authority} speaks only the HTTP+SSE transport of 2024-11-05, "
            "which is not supported. Use its Streamable HTTP URL, which often ends in /mcp in place of /sse."
        )

    def _handshake(self, opening: Message, line: CancelHandle) -> tuple[Message | None, _Session | None]:
        try:
            answer, session_id = self._post(opening, {}, line)
        except _Refused as refused:
            # An answer with 400 is that of a server which has read the request.
            is_unread = refused.status in _NOT_FOR_POST and (refused.answer is None or refused.status != 400)
            if is_unread and self._has_old_transport():
                raise self._old_transport() from None
            raise
        version = answer.at("result", "protocolVersion") if answer else None
        usable = isinstance(version, str) and re.fullmatch(r"[!-~]+", version)
        return answer, _Session(opening, version, session_id or None) if usable else None

    def _renewed(self, gone: _Session, line: CancelHandle) -> _Session:
        with self._renewing:
            if self._session is gone and gone.opening is not None:
                try:
                    session = self._handshake(gone.opening, line)[1]
                except _Refused as refused:
                    # Its answer has the id of the old `initialize`, and is no answer to anything now.
                    raise HttpFault(
                        f"The server ended the session and refused a new one. {refused}"
                    ) from None
                if session is None:
                    raise HttpFault("The server ended the session and refused a new one.")
                self._post(_INITIALIZED, session.headers(), line)
                self._session = session
            return self._session

    def _post(
        self, message: Message, headers: dict[str, str], line: CancelHandle
    ) -> tuple[Message | None, str]:
        """The answer, and the session id that came with it."""
        with self._request("POST", headers, message.line, line) as reply:
            if reply.head.status_code == 404 and "Mcp-Session-Id" in headers:
                raise _SessionGone("The server ended the session, and then the new one.")
            session_id = reply.header(b"mcp-session-id")
            if not reply.is_stream:
                return self._read_whole(reply, message), session_id
            if not message.is_request:
                return None, session_id
            answer = self._read_stream(reply, message, place := _Place())
        resuming = headers | ({"Mcp-Session-Id": session_id} if session_id else {})
        return answer or self._resume(message, resuming, place, line), session_id

    def _resume(
        self, message: Message, headers: dict[str, str], place: _Place, line: CancelHandle
    ) -> Message:
        """A server that numbers its events may end a stream early, and give the rest on a GET."""
        idle = 0
        while (last := place.last_event) and idle < MAX_IDLE_RESUMES:
            if line.hung_up.wait(place.wait_seconds):
                break
            with self._request("GET", headers | {"Last-Event-ID": last}, b"", line) as reply:
                if not reply.is_stream:
                    break
                if answer := self._read_stream(reply, message, place):
                    return answer
            idle = idle + 1 if place.last_event == last else 0
        raise HttpFault("The server ended its stream without an answer. The call may have run.")

    def _read_stream(self, reply: _Reply, request: Message, place: _Place) -> Message | None:
        """The answer, if it comes."""
        parser = sse.EventParser(self._remote.max_message_bytes)
        try:
            for event in (event for chunk in reply.connection.body() for event in parser.feed(chunk)):
                if event.name == "endpoint" and request.method in ("initialize", "server/discover"):
                    raise self._old_transport()
                if event.name != "message" or (message := _message_in(event.data)) is None:
                    continue
                if message.answers(request):
                    return message
                self._deliver(message.line)
        except sse.EventTooLarge:
            raise self._too_large() from None
        except (h11.ProtocolError, OSError):
            # A connection that is dropped is resumed as one that is ended.
            if not (parser.last_id or place.last_event):
                raise
        place.last_event = parser.last_id or place.last_event
        if parser.retry_ms is not None:
            place.wait_seconds = min(max(parser.retry_ms / 1000, MIN_RESUME_SECONDS), MAX_RESUME_SECONDS)
        return None

    def _read_whole(self, reply: _Reply, sent: Message) -> Message | None:
        body = bytearray()
        for chunk in reply.connection.body():
            body += chunk
            if len(body) > self._remote.max_message_bytes:
                raise self._too_large()
        status, answer = reply.head.status_code, _answer_in(bytes(body), sent)
        if status < 300 and (answer or not sent.is_request):
            return answer
        quoted = " ".join(body[: QUOTED_CHARS * 4].decode(errors="replace").split())[:QUOTED_CHARS]
        without = "" if answer else " without a JSON-RPC answer"
        text = f"{self._pool.authority} answered HTTP {status}{without}. {quoted}".strip()
        raise _Refused(text, status, bytes(body), answer)

    @contextmanager
    def _request(
        self, method: str, headers: dict[str, str], body: bytes, line: CancelHandle
    ) -> Iterator[_Reply]:
        headers = {
            "Host": self._pool.authority,
            "User-Agent": f"stdio-box/{__version__}",
            "Accept": "application/json, text/event-stream",
            **({"Content-Type": "application/json", "Content-Length": str(len(body))} if body else {}),
            **headers,
            **dict([self._remote.credential] if self._remote.credential else []),
        }
        url = self._remote.url
        for _ in range(MAX_REDIRECTS + 1):
            with self._pool.connection(line) as connection:
                reply = _Reply(connection.ask(method, _target(url), headers, body), connection)
                if reply.head.status_code not in _REDIRECTS:
                    yield reply
                    return
            url = self._redirected(url, reply.header(b"location"))
        raise HttpFault(f"{self._pool.authority} redirected more than {MAX_REDIRECTS} times.")

    def _redirected(self, url: str, location: str) -> str:
        with suppress(ValueError):
            if origin_of(following := urljoin(url, location)) == origin_of(self._remote.url):
                return following
        raise HttpFault(f"{self._pool.authority} redirected to another origin, which is not followed.")

    def _too_large(self) -> HttpFault:
        return HttpFault(f"The server sent a message of more than {self._remote.max_message_bytes} bytes.")


def _message_in(data: bytes) -> Message | None:
    try:
        return http_messages.parse(data)
    except NotAMessage:
        return None


def _answer_in(body: bytes, sent: Message) -> Message | None:
    if (message := _message_in(body)) is None or not sent.is_request:
        return None
    if message.answers(sent):
        return message
    # A server that refuses a request before reading it does not know its id.
    if isinstance(code := message.at("error", "code"), int):
        return http_messages.parse(http_messages.error(sent.id, code, str(message.at("error", "message"))))
    return None


def _target(url: str) -> str:
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return re.sub(r"[^!-~]+", lambda found: quote(found[0]), target)
