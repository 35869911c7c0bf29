"""Sending a long request while listening, since a vendor may refuse it and read no further."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import h11
import trio

from stdiobox.egress.channel import FAULTS, READ_BYTES, Channel, Remainder
from stdiobox.tasks import background


async def exchange(
    channel: Channel, head: h11.Request, body: bytes | AsyncIterator[bytes]
) -> h11.Response | h11.InformationalResponse:
    """Send the request, and give the head of its response."""
    if isinstance(body, bytes) and len(body) <= READ_BYTES:
        await channel.send(head, h11.Data(body), h11.EndOfMessage())
        return await channel.response()

    async def write() -> None:
        if isinstance(body, bytes):
            await channel.send(h11.Data(body))
        else:
            while (piece := await uplink.next_of(body)) is not None:
                await channel.send(h11.Data(piece))
        if not uplink.abandoned:
            await channel.send(h11.EndOfMessage())
        written.set()

    written = trio.Event()
    await channel.send(head)
    with _uplink_of(channel) as uplink:
        async with background(write):
            response = await channel.response()
            if response.status_code >= 300 and not written.is_set():
                uplink.abandon()
            await written.wait()
    channel.is_spoilt = uplink.abandoned
    return response


class _Uplink(Remainder):
    """Lies beneath TLS, which could not read the answer after one of its writes failed or was cancelled."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        super().__init__(stream)
        self.abandoned = False
        self._waits: set[trio.CancelScope] = set()

    def abandon(self) -> None:
        self.abandoned = True
        for scope in self._waits:
            scope.cancel()

    async def next_of(self, pieces: AsyncIterator[bytes]) -> bytes | None:
        with self._until_abandoned():
            return None if self.abandoned else await anext(pieces, None)
        return None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if not self.abandoned:
            try:
                with self._until_abandoned():
                    await super().send_all(data)
            except FAULTS:
                # The reader finds the vendor's answer, or the same fault.
                self.abandon()

    @contextmanager
    def _until_abandoned(self) -> Iterator[None]:
        with trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)


@contextmanager
def _uplink_of(channel: Channel) -> Iterator[_Uplink]:
    holder: object = channel
    name = "stream"
    while isinstance(stream := getattr(holder, name), trio.SSLStream):
        holder, name = stream, "transport_stream"
    setattr(holder, name, uplink := _Uplink(stream))
    try:
        yield uplink
    finally:
        setattr(holder, name, stream)
