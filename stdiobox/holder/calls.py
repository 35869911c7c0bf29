"""The box's side of one call of a held CLI: everything that happens before and after the holder runs it."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from stdiobox.holder import grammar, messages
from stdiobox.holder.errors import HeldRefusal, Reason, refusal_in
from stdiobox.holder.grammar import File, Value
from stdiobox.holder.jobroot import JobRoot
from stdiobox.provider.held import CliServer, Operation, ParameterType
from stdiobox.wire import exact

Send = Callable[[bytes], Awaitable[bytes]]


async def call_operation(
    server: CliServer, name: str, arguments: bytes | None, root: JobRoot | None, send: Send
) -> bytes:
    """Return the tool's result or raise `HeldRefusal`. With `root`, files are paths beneath it.

    `send` may start the instance and log in, so every refusal that can come before it does.
    """
    operation = grammar.find_operation(server, name)
    values = grammar.check(operation, _parse(arguments), paths=root is not None)
    if root is not None:
        values = await _take_from_job(root, operation, values)
    result = await send(exact.dumps(messages.inline_arguments(values)))
    if refusal := refusal_in(result):
        raise refusal
    outputs = {name: value for name, value in values.items() if isinstance(value, PurePosixPath)}
    return await _give_to_job(root, outputs, result) if root is not None and outputs else result


def _parse(arguments: bytes | None) -> object:
    try:
        parsed = exact.loads(arguments or b"null")
    except ValueError:
        message = "The arguments hold text or a number that cannot be passed to a program."
        raise HeldRefusal(
            Reason.WRONG_TYPE, message, "Send valid UTF-8, and whole surrogate pairs."
        ) from None
    return {} if parsed is None else parsed


async def _take_from_job(
    root: JobRoot, operation: Operation, values: Mapping[str, Value]
) -> dict[str, Value]:
    """Inputs are copied now, so nothing that the job does to them later reaches the program."""
    taken = dict(values)
    for param in operation.params:
        path = values.get(param.name)
        if not isinstance(path, PurePosixPath):
            continue
        if param.type is ParameterType.INPUT_FILE:
            taken[param.name] = File(path.name, await root.read(path, param.max_bytes))
        else:
            await root.check_writable(path)
    return taken


async def _give_to_job(root: JobRoot, outputs: Mapping[str, PurePosixPath], result: bytes) -> bytes:
    document: dict[str, Any] = exact.loads(result)
    blocks = document["content"]
    try:
        contents = dict(messages.read_resource(block) for block in blocks if block["type"] == "resource")
        files = {path: contents[name] for name, path in outputs.items()}
    except (LookupError, ValueError):
        message = "An output file did not arrive whole."
        raise HeldRefusal(Reason.OUTPUT_MISSING, message, "The operation itself did run.") from None
    await root.publish(files)
    written = [{"path": str(path), "bytes": len(content)} for path, content in files.items()]
    receipt = {"type": "text", "text": exact.dumps({"written": written}).decode()}
    document["content"] = [*(block for block in blocks if block["type"] != "resource"), receipt]
    return exact.dumps(document)
