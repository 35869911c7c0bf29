"""A vendor's MCP endpoint on the official Python SDK: remote_server.py PORT PEM_FILE ERA JOURNAL.

It wants one bearer token, serves one era only, and writes a line for each request that it gets.
"""

import json
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import JSONResponse

TOKEN = "real-token-of-the-vendor"
PORT, PEM_FILE, ERA, JOURNAL = sys.argv[1:]

server = MCPServer("vendor")


@server.tool()
async def count(to: int, context: Context) -> str:
    for done in range(1, to + 1):
        await context.report_progress(done, to)
        await anyio.sleep(0.05)
    return f"counted to {to}"


@server.tool()
def echo_credential(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


endpoint = server.streamable_http_app()


async def app(scope, receive, send):
    if scope["type"] != "http":
        return await endpoint(scope, receive, send)
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    with open(JOURNAL, "a") as journal:
        print(json.dumps({"method": scope["method"], **headers}), file=journal)
    if headers.get("authorization") != f"Bearer {TOKEN}":
        return await JSONResponse({"error": "unauthorized"}, 401)(scope, receive, send)
    if (headers.get("mcp-protocol-version") == "2026-07-28") != (ERA == "stateless"):
        refusal = {"jsonrpc": "2.0", "id": None, "error": {"code": -32022, "message": "Unsupported version"}}
        return await JSONResponse(refusal, 400)(scope, receive, send)
    return await endpoint(scope, receive, send)


uvicorn.run(app, host="127.0.0.1", port=int(PORT), ssl_certfile=PEM_FILE, log_level="warning")
