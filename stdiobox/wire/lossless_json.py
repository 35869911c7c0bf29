"""JSON as Python objects, with every number kept as it was written."""

from typing import Any

import msgspec

# Integers of any size are exact already; other numbers stay raw text.
_decoder = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text.encode()))


def loads(data: bytes | str) -> Any:
    """Raises ValueError for anything that is not JSON."""
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def dumps(value: object, *, sort_keys: bool = False, indent: int = 0) -> bytes:
    """UTF-8 with non-ASCII unescaped; compact unless `indent` is given."""
    data = msgspec.json.encode(value, order="sorted" if sort_keys else None)
    return msgspec.json.format(data, indent=indent) if indent else data
