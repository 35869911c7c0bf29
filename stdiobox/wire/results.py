"""Tool results that the box writes itself."""

from collections.abc import Mapping

import msgspec

from stdiobox.refusals import Refusal
from stdiobox.wire.jsonrpc import ABSENT, encode


class _Outcome(msgspec.Struct, gc=False, rename="camel"):
    is_error: msgspec.Raw = ABSENT


_decode_outcome = msgspec.json.Decoder(_Outcome).decode
_TRUE = msgspec.Raw(b"true")


def success(value: Mapping[str, object]) -> bytes:
    data = encode(value)
    block = {"type": "text", "text": data.decode()}
    return encode({"content": [block], "structuredContent": msgspec.Raw(data), "isError": False})


def refusal(reason: Refusal) -> bytes:
    return encode({"content": [{"type": "text", "text": encode(reason.as_json()).decode()}], "isError": True})


def is_error(result: bytes) -> bool:
    return _decode_outcome(result).is_error == _TRUE
