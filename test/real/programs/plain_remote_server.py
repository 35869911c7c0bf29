"""An endpoint on the official Python SDK, with no token: plain_remote_server.py PORT TRANSPORT."""

import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import MCPServer
from pydantic import Field

server = MCPServer("vendor")


@server.tool()
def find(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return f"found in {region}"


app = server.sse_app(sse_path="/mcp") if sys.argv[2] == "sse" else server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
