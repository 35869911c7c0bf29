"""Connections after they have stopped speaking HTTP: tunnels and WebSockets."""

from collections.abc import Callable
from contextlib import suppress

import trio

from stdiobox.egress.channel import FAULTS, READ_BYTES, Channel

# How long the vendor may go on after the child has finished sending.
HALF_CLOSED_SECONDS = 30


class Remainder(trio.abc.Stream):
    """A channel's stream, starting with the bytes that h11 had read past the last message."""

    def __init__(self, channel: Channel) -> None:
        self._stream = channel.stream
        self._early = channel.http.trailing_data[0]

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if not self._early:
            return await self._stream.receive_some(max_bytes)
        await trio.lowlevel.checkpoint()
        data = self._early[:max_bytes]
        self._early = self._early[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


async def splice(
    child: trio.abc.Stream, vendor: trio.abc.Stream, toward_child: Callable[[bytes], bytes] = bytes
) -> None:
    """Copy both ways until either side ends. On a plain socket, the vendor may answer the child's end."""

    async def copy(source: trio.abc.Stream, sink: trio.abc.Stream, change: Callable[[bytes], bytes]) -> None:
        with suppress(*FAULTS):
            while data := await source.receive_some(READ_BYTES):
                if changed := change(bytes(data)):
                    await sink.send_all(changed)
            if isinstance(sink, trio.SocketStream):
                await sink.send_eof()
                await trio.sleep(HALF_CLOSED_SECONDS)
        tasks.cancel_scope.cancel()

    async with trio.open_nursery() as tasks:
        tasks.start_soon(copy, child, vendor, bytes)
        tasks.start_soon(copy, vendor, child, toward_child)
