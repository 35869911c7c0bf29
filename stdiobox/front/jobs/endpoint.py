"""One job's socket for one provider."""

import socket
from contextlib import suppress
from dataclasses import dataclass

import trio

from stdiobox import logs
from stdiobox.front.jobs.conversation import Conversation
from stdiobox.front.jobs.job import Job, refused
from stdiobox.front.jobs.line_socket import LineSocket, accept
from stdiobox.front.jobs.services import Service
from stdiobox.holder.errors import Reason, job_error
from stdiobox.instances.peer import Progress
from stdiobox.wire import eras, jsonrpc
from stdiobox.wire.eras import Request
from stdiobox.wire.jsonrpc import RpcError

CONNECTIONS_PER_JOB = 16
CALLS_PER_SOCKET = 32
# A job that closes one connection and opens another must not be refused because we saw the second first.
CLOSE_GRACE_SECONDS = 0.05

log = logs.get("jobs")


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
