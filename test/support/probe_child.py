"""A stdio server whose one tool runs the Python it is sent, so a test can see the world as a child does."""

import errno
import json
import os
import sys

TOOLS = [{"name": "run", "description": "Run code; answer with `result`.", "inputSchema": {"type": "object"}}]


def attempt(action, *arguments):
    """What became of a call: "allowed", or the name of its errno."""
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, repr(error))
    return "allowed"


def read(path):
    with open(path, "rb") as file:
        return file.read()


def write(path, text="x"):
    with open(path, "w") as file:
        file.write(text)


def answer(method, params, names):
    if method == "initialize":
        server = {"name": "probe", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": server}
    if method == "tools/list":
        return {"tools": TOOLS}
    if method == "tools/call" and params["name"] != "run":
        return {"content": []}
    if method == "tools/call":
        names.update(params["arguments"], result=None)
        exec(names["code"], names)
        return {"content": [], "structuredContent": {"result": names["result"]}}
    return {}


def main():
    names = {"os": os, "sys": sys, "attempt": attempt, "read": read, "write": write}
    print("probe is up", file=sys.stderr, flush=True)
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = answer(message["method"], message.get("params"), names)
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
