"""MCP on a job's socket. It keeps no session, so a client may reconnect at any time."""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio
from msgspec import Raw

from stdiobox import logs
from stdiobox.instances.mcp_client import Progress
from stdiobox.jobs.job import Job, refused
from stdiobox.jobs.line_socket import LineSocket, accept
from stdiobox.jobs.services import Service
from stdiobox.kinds.cli.errors import Reason, job_error
from stdiobox.wire import eras, jsonrpc
from stdiobox.wire.eras import Era, Request
from stdiobox.wire.jsonrpc import NULL, Members, RpcError
from stdiobox.wire.lines import Overlong

CONNECTIONS_PER_JOB = 16
CALLS_PER_SOCKET = 32
# A job that closes one connection and opens another must not be refused because we saw the second first.
CLOSE_GRACE_SECONDS = 0.05

log = logs.get("jobs")
if TYPE_CHECKING:
    pass

# Parsed in full, a line can take twenty times its size.
MAX_LENIENT_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Limits:
    idle_seconds: float
    max_message_bytes: int


class Endpoint:
    """`connections` is shared by all of the job's endpoints."""

    def __init__(self, job: Job, service: Service, limits: Limits, connections: set[socket.socket]) -> None:
        self.job = job
        self.answers = service.answers(job.order)
        self.turns = trio.Semaphore(CALLS_PER_SOCKET)
        self._service = service
        self._limits = limits
        self._connections = connections

    async def serve(self, listener: socket.socket) -> None:
        async with trio.open_nursery() as conversations:
            while True:
                await trio.lowlevel.wait_readable(listener)
                if len(self._connections) >= CONNECTIONS_PER_JOB:
                    await trio.sleep(CLOSE_GRACE_SECONDS)
                connection = await accept(listener)
                if len(self._connections) < CONNECTIONS_PER_JOB:
                    self._connections.add(connection)
                    conversations.start_soon(self._converse, connection)
                else:
                    _turn_away(connection)

    async def call(self, request: Request, progress: Progress | None) -> bytes:
        """The tool's result. Raises RpcError for what a held CLI refuses or fails."""
        tool, arguments = eras.read_tool_call(request)
        calls = self._service.calls
        result = await calls.run(self.job.call(request, tool, arguments, progress))
        if self._service.kind != "cli":
            return result
        if tool not in calls.catalog.tools:
            hint = "Use a name from tools/list."
            raise refused(Reason.UNKNOWN_OPERATION, "This tool has no such operation.", hint=hint)
        if error := job_error(result):
            raise RpcError(error.code, error.message, error.data)
        return result

    async def _converse(self, connection: socket.socket) -> None:
        peer = LineSocket(connection, self._limits.max_message_bytes, self._limits.idle_seconds)
        try:
            await Conversation(peer, self).run()
        except Exception as error:
            log.bug("job_connection_failed", error)
        finally:
            self._connections.remove(connection)
            connection.close()


def _turn_away(connection: socket.socket) -> None:
    message = f"This job has {CONNECTIONS_PER_JOB} connections already. Close one, or share it."
    error = refused("too_many_connections", message)
    with connection, suppress(OSError):
        connection.send(jsonrpc.as_line(jsonrpc.error_response(jsonrpc.NULL, error)))


@dataclass(eq=False)
class _Pending:
    request: Request
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Conversation:
    def __init__(self, peer: LineSocket, endpoint: "Endpoint") -> None:
        self._peer = peer
        self._endpoint = endpoint
        self._pending: set[_Pending] = set()

    async def run(self) -> None:
        """Returns when the peer has no more to ask and has all its answers. Only a detach cancels it."""
        try:
            async with trio.open_nursery() as self._calls:
                await self._peer.read(self._take)
                # Only in the stateless era does hanging up cancel a call.
                if self._peer.peer_is_gone():
                    for pending in self._pending:
                        if pending.request.era is Era.STATELESS:
                            pending.scope.cancel()
        finally:
            if self._endpoint.job.ended:
                self._say_detached()

    async def _take(self, line: bytes | Overlong) -> None:
        if isinstance(line, Overlong):
            limit = self._peer.max_line_bytes
            message = f"A message may have {limit} bytes at most. Pass large content as a file."
            await self._fail(NULL, refused("message_too_large", message, limit_bytes=limit))
            return
        try:
            jsonrpc.check_text(line)
            await self._dispatch(jsonrpc.decode(line))
        except RpcError as error:
            await self._fail(_id_of(line), error)

    async def _dispatch(self, message: jsonrpc.Message) -> None:
        if not message.id and message.method == "notifications/cancelled":
            self._cancel((jsonrpc.members(message.params) or {}).get("requestId"))
        if not (message.id and message.method):
            return
        request = eras.read_request(message)
        eras.check_version(request)
        if request.method != "tools/call":
            await self._peer.send(jsonrpc.response(request.id, self._endpoint.answers.result(request)))
            return
        self._pending.add(pending := _Pending(request))
        # No more is read meanwhile, which is what bounds a job's share of memory.
        await self._endpoint.turns.acquire()
        self._calls.start_soon(self._call, pending)

    async def _call(self, pending: _Pending) -> None:
        try:
            with self._peer.busy(), self._endpoint.job.calling():
                reply = None
                with pending.scope:
                    reply = await self._reply_to(pending.request)
                self._pending.remove(pending)
                if reply is not None:
                    await self._peer.send(reply)
        finally:
            self._endpoint.turns.release()

    async def _reply_to(self, request: Request) -> bytes:
        def progress(params: Members) -> None:
            self._peer.send_or_drop(eras.progress_notification(request, params))

        try:
            result = await self._endpoint.call(request, progress if "progressToken" in request.meta else None)
            return jsonrpc.response(request.id, eras.tool_result(request.era, result))
        except RpcError as error:
            return jsonrpc.error_response(request.id, error)
        except Exception as error:
            log.bug("job_call_failed", error)
            failure = RpcError(jsonrpc.INTERNAL_ERROR, "The box failed on this call. Its log says where.")
            return jsonrpc.error_response(request.id, failure)

    def _cancel(self, request_id: Raw | None) -> None:
        for pending in self._pending:
            if pending.request.id == request_id:
                pending.scope.cancel()

    async def _fail(self, request_id: Raw, error: RpcError) -> None:
        await self._peer.send(jsonrpc.error_response(request_id, error))

    def _say_detached(self) -> None:
        error = refused("detached", "This job was detached. A call that was running may have had its effect.")
        for request_id in [*(pending.request.id for pending in self._pending), NULL]:
            self._peer.send_or_drop(jsonrpc.error_response(request_id, error))


def _id_of(line: bytes) -> Raw:
    """As much as can be told of a bad request, so that its sender does not wait for ever."""
    # Python's parser reads what ours refuses and agents do send: NaN, or half of a surrogate pair.
    with suppress(RecursionError, ValueError):
        if (members := jsonrpc.members(line)) is None and len(line) <= MAX_LENIENT_BYTES:
            match json.loads(line.decode(errors="replace")):
                case {"id": str() | int() as lenient}:
                    members = {"id": Raw(json.dumps(lenient).encode())}
        found = (members or {}).get("id", NULL)
        if jsonrpc.string(found) is not None or jsonrpc.first_byte(found) in b"-0123456789":
            return found
    return NULL
