"""Lists and calls tools with the official Python client. Reads a job on stdin and prints a report."""

import json
import sys

import anyio
from mcp import Client
from mcp.client.oauth import BearerAuth, BrowserAuth


async def main(job):
    report = {"results": [], "progress": []}

    async def on_progress(done, total, message):
        report["progress"].append(done)

    async def open_url(url):
        await anyio.open_process([*job["browser"], url], stderr=None)

    auth = BearerAuth(job["token"]) if "token" in job else BrowserAuth("stdio-box-test", open_url=open_url)
    async with Client(job["url"], mode=job["mode"], auth=auth) as client:
        report["version"] = client.protocol_version
        report["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        for name, arguments in job["calls"]:
            result = await client.call_tool(name, arguments, progress_callback=on_progress)
            report["results"].append(result.model_dump(mode="json", by_alias=True, exclude_none=True))
    print(json.dumps(report))


anyio.run(main, json.load(sys.stdin))
