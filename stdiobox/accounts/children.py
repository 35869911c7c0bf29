"""Running a tool check in a child."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from stdiobox.provider.account import Account
from stdiobox.provider.descriptor import ToolCheck
from stdiobox.refusals import Refusal, ungrouped

if TYPE_CHECKING:
    from stdiobox.instances.link import ToolCall
    from stdiobox.instances.supervisor import Supervisor


async def call_one_off(supervisor: Supervisor, account: Account, check: ToolCheck) -> bytes:
    with ungrouped():
        async with supervisor.one_off(account) as running:
            return await _within_time(running.call, check)


async def call_serving(supervisor: Supervisor, account: Account, check: ToolCheck) -> bytes:
    return await _within_time(lambda call: supervisor.call(account, call), check)


async def _within_time(call: Callable[[ToolCall], Awaitable[bytes]], check: ToolCheck) -> bytes:
    from stdiobox.instances.link import ToolCall

    with trio.move_on_after(check.timeout_seconds):
        return await call(ToolCall(check.name, json.dumps(dict(check.arguments)).encode()))
    raise Refusal("upstream_timeout", f"the tool {check.name} did not answer in {check.timeout_seconds} s")
