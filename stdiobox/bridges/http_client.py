"""The client side of MCP over HTTP: both eras, JSON and SSE, sessions, and redirects within the origin."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote, urljoin, urlsplit

import h11

from stdiobox import __version__
from stdiobox.bridges import http_messages
from stdiobox.bridges.http_connection import CancelHandle, Connection, HttpFault, Pool, origin_of
from stdiobox.bridges.http_messages import Message, Mirrored, NotAMessage
from stdiobox.bridges.http_settings import Remote
from stdiobox.wire import sse

MAX_REDIRECTS = 5
MAX_IDLE_RESUMES = 5
RESUME_SECONDS = 1
QUOTED_CHARS = 300

_REDIRECTS = (301, 302, 307, 308)
_INITIALIZED = http_messages.parse(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')

Deliver = Callable[[bytes], None]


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

    def __init__(self, remote: Remote, deliver: Deliver) -> None:
        self._remote = remote
        self._deliver = deliver
        self._pool = Pool(remote.url, remote.proxy)
        self._session = _Session()
        self._renewing = threading.Lock()
        self._mirrored: dict[str, Mirrored] = {}

    def send(self, message: Message, line: CancelHandle) -> Message | None:
        """Deliver all that the server says on the way, and return a request's answer. Raises HttpFault."""
        if message.stateless_version is not None:
            answer = self._post(message, http_messages.stateless_headers(message, self._mirrored), line)[0]
            if answer is not None and message.method == "tools/list":
                self._mirrored.update(http_messages.mirrored_arguments(answer))
            return answer
        if message.method == "initialize" and message.is_request:
            answer, session = self._handshake(message, line)
            self._session = session or self._session
            return answer
        session = self._session
        try:
            return self._post(message, session.headers(), line)[0]
        except _SessionGone:
            # A 404 means that the server did not act on it. Only a request still makes sense afterwards.
            if not message.is_request:
                return None
            return self._post(message, self._renewed(session, line).headers(), line)[0]

    def end_session(self, line: CancelHandle) -> None:
        if self._session.id:
            with suppress(HttpFault), self._request("DELETE", self._session.headers(), b"", line):
                pass

    def _handshake(self, opening: Message, line: CancelHandle) -> tuple[Message | None, _Session | None]:
        answer, session_id = self._post(opening, {}, line)
        version = answer.at("result", "protocolVersion") if answer else None
        usable = isinstance(version, str) and re.fullmatch(r"[!-~]+", version)
        return answer, _Session(opening, version, session_id or None) if usable else None

    def _renewed(self, gone: _Session, line: CancelHandle) -> _Session:
        with self._renewing:
            if self._session is gone and gone.opening is not None:
                session = self._handshake(gone.opening, line)[1]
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
            answer, last_event = self._read_stream(reply, message)
        resuming = headers | ({"Mcp-Session-Id": session_id} if session_id else {})
        return answer or self._resume(message, resuming, last_event, line), session_id

    def _resume(
        self, message: Message, headers: dict[str, str], last_event: str | None, line: CancelHandle
    ) -> Message:
        """A server that numbers its events may end a stream early, and give the rest on a GET."""
        idle = 0
        while last_event and idle < MAX_IDLE_RESUMES and not line.hung_up.wait(RESUME_SECONDS):
            with self._request("GET", headers | {"Last-Event-ID": last_event}, b"", line) as reply:
                if not reply.is_stream:
                    break
                answer, newer = self._read_stream(reply, message)
            if answer is not None:
                return answer
            idle, last_event = (0, newer) if newer and newer != last_event else (idle + 1, last_event)
        raise HttpFault("The server ended its stream without an answer. The call may have run.")

    def _read_stream(self, reply: _Reply, request: Message) -> tuple[Message | None, str | None]:
        """The answer if it comes, and the id of the last event."""
        parser, last_event = sse.EventParser(self._remote.max_message_bytes), None
        try:
            for event in (event for chunk in reply.connection.body() for event in parser.feed(chunk)):
                last_event = event.id or last_event
                if event.name != "message" or (message := _message_in(event.data)) is None:
                    continue
                if message.answers(request):
                    return message, last_event
                self._deliver(message.line)
        except sse.EventTooLarge:
            raise self._too_large() from None
        return None, last_event

    def _read_whole(self, reply: _Reply, sent: Message) -> Message | None:
        body = bytearray()
        for chunk in reply.connection.body():
            body += chunk
            if len(body) > self._remote.max_message_bytes:
                raise self._too_large()
        status, message = reply.head.status_code, _message_in(bytes(body))
        if not sent.is_request and status < 300:
            return None
        if message is not None and message.answers(sent):
            return message
        # A server that refuses a request before reading it does not know its id.
        if message is not None and sent.is_request and isinstance(code := message.at("error", "code"), int):
            text = str(message.at("error", "message"))
            return http_messages.parse(http_messages.error(sent.id, code, text))
        quoted = " ".join(body[: QUOTED_CHARS * 4].decode(errors="replace").split())[:QUOTED_CHARS]
        raise HttpFault(
            f"{self._pool.authority} answered HTTP {status} without a JSON-RPC answer. {quoted}".strip()
        )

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


def _target(url: str) -> str:
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return re.sub(r"[^!-~]+", lambda found: quote(found[0]), target)
