"""The child of every contender: as cheap as a server can be, so that the bridge is what is measured."""

import json
import sys

TOOLS = [
    {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}},
    {"name": "large", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}},
]
LINE = json.dumps('Row 12, "quoted", with the kind of words and white space that a vendor returns.\n')[1:-1]
MEBIBYTE = (LINE * (2**20 // len(LINE))).encode()


def result(method, params):
    if method == "tools/call":
        text = json.dumps(params["arguments"]["text"])[1:-1].encode()
        padding = MEBIBYTE if params["name"] == "large" else b""
        return b'{"content":[{"type":"text","text":"%b%b"}]}' % (text, padding)
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bench", "version": "1"}}
        return json.dumps({"protocolVersion": params["protocolVersion"], **about}).encode()
    return {"tools/list": json.dumps({"tools": TOOLS}).encode(), "ping": b"{}"}.get(method)


def main():
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if "id" in message and "method" in message:
            found = result(message["method"], message.get("params"))
            answer = b'"result":' + found if found else b'"error":{"code":-32601,"message":"unknown"}'
            sys.stdout.buffer.write(
                b'{"jsonrpc":"2.0","id":%b,%b}\n' % (json.dumps(message["id"]).encode(), answer)
            )
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
