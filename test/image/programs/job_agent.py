"""An agent in a job's container. It calls tools with the official client and keeps all that it is told."""

import json
import os
import shlex
import socket
import sys

import anyio
from mcp import Client, StdioServerParameters


async def use(name, server, calls):
    # `tee` keeps the socket's bytes as they came, whatever the client makes of them.
    command = f"{shlex.join([server['command'], *server['args']])} | tee /job/{name}.received"
    async with Client(StdioServerParameters(command="sh", args=["-c", command])) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        results = [await client.call_tool(tool, arguments) for tool, arguments in calls]
    dumped = [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in results]
    return {"tools": tools, "results": dumped}


async def main(task):
    report = {
        name: await use(name, server, task["calls"][name]) for name, server in task["mcpServers"].items()
    }
    report["environment"] = dict(os.environ)
    report["interfaces"] = [name for _, name in socket.if_nameindex()]
    report["visible"] = [path for path in task["look_for"] if os.path.exists(path)]
    print(json.dumps(report))


anyio.run(main, json.load(sys.stdin))
