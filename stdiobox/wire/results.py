"""Results that the box writes itself, or mends."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from stdiobox.refusals import Refusal
from stdiobox.wire import lossless_json
from stdiobox.wire.jsonrpc import (
    ABSENT,
    MAX_VALUES,
    NULL,
    Members,
    batch,
    encode,
    first_byte,
    may_have,
    member,
    members,
    most_values,
    string,
)


class _Outcome(msgspec.Struct, gc=False, rename="camel"):
    is_error: msgspec.Raw = ABSENT


_decode_outcome = msgspec.json.Decoder(_Outcome).decode
_NEVER_NULL = ("content", "structuredContent", "isError", "_meta", "resultType")
_TRUE = msgspec.Raw(b"true")


def success(value: Mapping[str, object]) -> bytes:
    data = encode(value)
    block = {"type": "text", "text": data.decode()}
    return encode({"content": [block], "structuredContent": msgspec.Raw(data), "isError": False})


def refusal(reason: Refusal) -> bytes:
    return encode({"content": [{"type": "text", "text": encode(reason.as_json()).decode()}], "isError": True})


def mended(result: bytes, found: Members) -> bytes:
    """A child's result, opened as `found`, in a shape that strict clients take. A sound one is kept."""
    if "content" in found and "structuredContent" not in found and NULL not in found.values():
        return result
    kept = {key: value for key, value in found.items() if value != NULL or key not in _NEVER_NULL}
    structured = kept.get("structuredContent")
    if "content" not in kept:
        rest = {key: value for key, value in kept.items() if key not in _NEVER_NULL}
        data = structured or (encode(rest) if rest else None)
        kept["content"] = msgspec.Raw(encode([_as_text(data)] if data else []))
    # Handshake callers cannot be given any other than an object, so it must be in the text too.
    elif structured and first_byte(structured) != b"{" and not _is_said(structured, kept["content"]):
        kept["content"] = _with_text(kept["content"], structured)
    return result if kept == found else encode(kept)


def without_nulls(result: bytes, found: Members) -> bytes:
    """The same for a prompt, a resource or a completion. Go writes an empty list as null."""
    if NULL not in found.values():
        return result
    empty = {key: () for key in ("messages", "contents") if key in found}
    return encode({**empty, **{key: value for key, value in found.items() if value != NULL}})


def with_note(result: bytes, text: str) -> bytes:
    """A tool's result with the box's own words after the server's."""
    found = members(result) or {}
    return encode({**found, "content": _with_text(found.get("content", msgspec.Raw(b"[]")), text.encode())})


def _with_text(content: msgspec.Raw, data: bytes | msgspec.Raw) -> msgspec.Raw:
    comma = b"," if batch(content) else b""
    return msgspec.Raw(b"".join((memoryview(content)[:-1], comma, encode(_as_text(data)), b"]")))


def _as_text(data: bytes | msgspec.Raw) -> dict[str, str]:
    return {"type": "text", "text": bytes(data).decode()}


def _is_said(structured: msgspec.Raw, content: msgspec.Raw) -> bool:
    value = string(structured)
    for block in batch(content) or ():
        text = string(member(block, "text"))
        # Too much to compare without holding up everyone. A text of the same kind is taken for it.
        if text and max(most_values(text.encode()), most_values(bytes(structured))) > MAX_VALUES:
            return text.lstrip()[:1].encode() == first_byte(structured) or text == value
        with suppress(ValueError):
            if text and (
                text == value or lossless_json.loads(text) == lossless_json.loads(bytes(structured))
            ):
                return True
    return False


def is_error(result: bytes) -> bool:
    return may_have(result, b"isError") and _decode_outcome(result).is_error == _TRUE
