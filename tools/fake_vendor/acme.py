#!/usr/bin/env -S python3 -IS
"""The fake vendor's CLI. It keeps a token under HOME, and some of its commands misbehave on purpose.

It is copied to where a slot can run it, so it needs nothing but the standard library.
"""

import json
import os
import socket
import sys
import time

SESSION = os.path.expanduser("~/.acme/session.json")
LINGER_SECONDS = 120


def ask(command, **body):
    host, port = os.environ["ACME_URL"].removeprefix("http://").split(":")
    data = json.dumps(body).encode()
    try:
        with socket.create_connection((host, int(port))) as vendor:
            vendor.sendall(
                b"POST /%s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (command.encode(), len(data), data)
            )
            head, _, reply = vendor.makefile("rb").read().partition(b"\r\n\r\n")
    except OSError as error:
        sys.exit(f"acme: {error}")
    if head.split()[1] != b"200":
        sys.exit(f"acme: permission denied for {data.decode()}")
    return json.loads(reply)


def announce():
    ask("started", pid=os.getpid(), uid=os.getuid(), argv=sys.argv[1:], env=dict(os.environ))


def read(path):
    with open(path, "rb") as file:
        return file.read()


def write(path, content):
    with open(path, "wb") as file:
        file.write(content)


def keep(reply):
    os.makedirs(os.path.dirname(SESSION), exist_ok=True)
    write(f"{SESSION}.new", json.dumps({"version": 1, "auth": reply}).encode())
    os.rename(f"{SESSION}.new", SESSION)


def misbehave(command, arguments, token):
    if command == "leak":
        leaked = f"token {token} password {read(arguments[0]).decode()}"
        print(leaked)
        write(arguments[1], b"\0" + leaked.encode())
    elif command == "flood":
        while True:
            print("x" * 1023)
    elif command == "hang":
        time.sleep(LINGER_SECONDS)
    elif command == "linger" and os.fork() == 0:
        announce()
        time.sleep(LINGER_SECONDS)


def main(command, *arguments):
    announce()
    if command == "login":
        keep(ask("login", user=arguments[0], password=sys.stdin.read()))
        return
    token = json.loads(read(SESSION))["auth"]["token"] if os.path.exists(SESSION) else ""
    reply = ask(command, token=token)
    if command == "whoami":
        print(reply["user"])
    elif command == "echo":
        print(*arguments)
    elif command == "upper":
        write(arguments[1], read(arguments[0]).upper())
        print(f"converted {os.path.basename(arguments[0])}")
    elif command == "wait":
        write(arguments[0], b"released\n")
    elif command == "renew":
        keep(reply)
        print(f"replaced {token} with {reply['token']}")
    else:
        misbehave(command, arguments, token)


if __name__ == "__main__":
    main(*sys.argv[1:])
