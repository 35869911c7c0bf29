"""The holder: the MCP stdio server that runs in a slot and is the only parent of a held CLI.

Only the box speaks to it. It ends, with every run that it started, when stdin closes or on SIGTERM.
"""

import math
import os
import signal
from contextlib import suppress
from typing import Any

import msgspec
import trio

from stdiobox import __version__
from stdiobox.kinds.cli import messages
from stdiobox.kinds.cli.runner.tools import Tools
from stdiobox.provider import held
from stdiobox.wire.jsonrpc import METHOD_NOT_FOUND
from stdiobox.wire.lines import LineFramer

PROTOCOL_VERSION = "2025-11-25"
# Inputs travel as base64, beside a call's other arguments.
MAX_LINE_BYTES = 2 * held.MAX_CALL_INPUT_BYTES

RequestId = int | str


class Message(msgspec.Struct):
    method: str = ""
    id: RequestId | None = None
    params: dict[str, Any] = {}


class Holder:
    def __init__(self, tasks: trio.Nursery, outbox: trio.MemorySendChannel[bytes]) -> None:
        self._tasks = tasks
        self._outbox = outbox
        self._tools: Tools | None = None
        self._calls: dict[RequestId, trio.CancelScope] = {}

    def receive(self, message: Message) -> None:
        if message.id is not None:
            self._request(message.id, message.method, message.params)
        elif message.method == "notifications/cancelled" and message.params["requestId"] in self._calls:
            self._calls[message.params["requestId"]].cancel()

    def _request(self, request: RequestId, method: str, params: dict[str, Any]) -> None:
        match method, self._tools:
            case "initialize", _:
                about = {"name": "stdio-box-holder", "version": __version__}
                greeting = {"protocolVersion": PROTOCOL_VERSION, "capabilities": {"tools": {}}}
                self._send(id=request, result={**greeting, "serverInfo": about})
            case "ping", _:
                self._send(id=request, result={})
            case messages.OPEN_METHOD, None:
                self._tools = Tools(msgspec.convert(params, messages.Opening), self._tasks, self._report)
                self._send(id=request, result={})
            case "tools/list", tools:
                self._send(id=request, result={"tools": held.tool_definitions(tools.server) if tools else []})
            case "tools/call", Tools() as tools:
                self._calls[request] = trio.CancelScope()
                self._tasks.start_soon(self._call, tools, request, params)
            case _:
                self._send(id=request, error={"code": METHOD_NOT_FOUND, "message": "Method not found"})

    async def _call(self, tools: Tools, request: RequestId, params: dict[str, Any]) -> None:
        with self._calls[request]:
            result = await tools.call(params["name"], params.get("arguments") or {})
            self._send(id=request, result=msgspec.Raw(result))
        del self._calls[request]

    def _report(self, session: messages.SavedLogin) -> None:
        self._send(method=messages.SESSION_NOTIFICATION, params=session)

    def _send(self, **members: object) -> None:
        self._outbox.send_nowait(msgspec.json.encode({"jsonrpc": "2.0", **members}) + b"\n")


async def serve(stdin: trio.abc.ReceiveStream, stdout: trio.abc.SendStream) -> None:
    # The limit on calls at once bounds this queue. With one writer, no cancelled call can cut a line short.
    outbox, lines = trio.open_memory_channel[bytes](math.inf)
    framer = LineFramer(MAX_LINE_BYTES)
    async with trio.open_nursery() as tasks:
        tasks.start_soon(_write, lines, stdout, tasks.cancel_scope)
        holder = Holder(tasks, outbox)
        async for chunk in stdin:
            for line in framer.feed(bytes(chunk)):
                if isinstance(line, bytes):
                    holder.receive(msgspec.json.decode(line, type=Message))
        tasks.cancel_scope.cancel()


async def _write(
    lines: trio.MemoryReceiveChannel[bytes], stdout: trio.abc.SendStream, serving: trio.CancelScope
) -> None:
    with suppress(trio.BrokenResourceError):
        async for line in lines:
            await stdout.send_all(line)
    serving.cancel()


async def _cancel_on_signal(scope: trio.CancelScope) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        await anext(signals)
        scope.cancel()


async def main() -> None:
    os.umask(0o077)
    async with trio.open_nursery() as tasks:
        tasks.start_soon(_cancel_on_signal, tasks.cancel_scope)
        await serve(trio.lowlevel.FdStream(os.dup(0)), trio.lowlevel.FdStream(os.dup(1)))
        tasks.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
