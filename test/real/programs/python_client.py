"""Lists and calls tools with the official Python client. Reads a job on stdin and prints a report."""

import json
import sys

import anyio
from mcp import Client
from mcp.client.oauth import BearerAuth


async def main(job):
    report = {"results": [], "progress": []}

    async def on_progress(done, total, message):
        report["progress"].append(done)

    async with Client(job["url"], mode=job["mode"], auth=BearerAuth(job["token"])) as client:
        report["version"] = client.protocol_version
        report["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        for name, arguments in job["calls"]:
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            report["results"].append(result.model_dump(mode="json", by_alias=True, exclude_none=True))
    print(json.dumps(report))


anyio.run(main, json.load(sys.stdin))
