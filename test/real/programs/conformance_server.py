"""The tools that the conformance suite asks for, as a stdio server on the official Python SDK."""

import base64
import io
import wave

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
PROGRESS_STEP_SECONDS = 0.05


def text(words):
    return {"type": "text", "text": words}


def resource(uri, mime_type, words):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": mime_type, "text": words}}


def silence():
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(b"\x80" * 8)
    return {"type": "audio", "data": base64.b64encode(sound.getvalue()).decode(), "mimeType": "audio/wav"}


IMAGE = {"type": "image", "data": PIXEL_PNG, "mimeType": "image/png"}
CONTENT = {
    "test_simple_text": [text("This is a simple text response for testing.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [silence()],
    "test_embedded_resource": [resource("test://embedded-resource", "text/plain", "Embedded.")],
    "test_multiple_content_types": [
        text("Mixed:"),
        IMAGE,
        resource("test://mixed", "application/json", "{}"),
    ],
    "test_error_handling": [text("This tool always fails.")],
    "test_tool_with_progress": [text("Finished.")],
    "test_missing_capability": [],
    "test_streaming_elicitation": [text("Finished.")],
    "test_logging_tool": [text("Logged.")],
    "test_custom_headers": [text("Received.")],
    "json_schema_2020_12_tool": [text("Received.")],
}
STRING = {"type": "string"}
SCHEMAS = {
    "test_custom_headers": {"type": "object", "properties": {"region": STRING | {"x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": {
                "$anchor": "addressDef",
                "type": "object",
                "properties": {"street": STRING, "city": STRING},
            }
        },
        "properties": {
            "name": STRING,
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": STRING | {"enum": ["phone", "email"]},
            "phone": STRING,
            "email": STRING,
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}


async def list_tools(context, params):
    tools = [
        {
            "name": name,
            "description": name.replace("_", " "),
            "inputSchema": SCHEMAS.get(name, {"type": "object"}),
        }
        for name in CONTENT
    ]
    return types.ListToolsResult.model_validate({"tools": tools})


async def call_tool(context, params):
    match params.name:
        case "test_missing_capability":
            needs = {"requiredCapabilities": {"sampling": {}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling.", needs)
        case "test_tool_with_progress":
            for done in (0, 50, 100):
                await context.session.report_progress(done, 100)
                await anyio.sleep(PROGRESS_STEP_SECONDS)
        # The next two send what the suite forbids a caller to see; the box has to hold it back.
        case "test_logging_tool":
            await context.session.send_log_message("info", "Nobody asked for this line.")
        case "test_streaming_elicitation":
            await context.session.send_ping()
    failed = params.name == "test_error_handling"
    return types.CallToolResult.model_validate({"content": CONTENT[params.name], "isError": failed})


async def main():
    server = Server("conformance", version="1.0.0", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


anyio.run(main)
