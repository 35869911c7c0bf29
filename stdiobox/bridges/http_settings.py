"""Where `mcp-http-bridge` connects, from its arguments or, as the box's child, from its environment."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

URL_VARIABLE = "MCP_REMOTE_URL"
HEADER_VARIABLE = "MCP_REMOTE_HEADER"
LIMIT_VARIABLE = "MCP_REMOTE_MAX_MESSAGE_BYTES"
MAX_MESSAGE_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class Remote:
    url: str
    # The name and the value of the header that carries the placeholder, if the server asks for one.
    credential: tuple[str, str] | None = field(repr=False)
    proxy: str | None = field(default=None, repr=False)
    max_message_bytes: int = MAX_MESSAGE_BYTES


def read(argv: Sequence[str] | None, environ: Mapping[str, str]) -> Remote:
    """Exits with status 2 and a message when they do not describe an endpoint."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.child:
        if missing := [n for n in (URL_VARIABLE, "HTTPS_PROXY") if not environ.get(n)]:
            parser.error(f"--child is for the box, which sets {', '.join(missing)}")
        name, _, value = environ.get(HEADER_VARIABLE, "").partition(": ")
        limit = int(environ.get(LIMIT_VARIABLE, MAX_MESSAGE_BYTES))
        return Remote(environ[URL_VARIABLE], (name, value) if name else None, environ["HTTPS_PROXY"], limit)
    if not _is_base_url(args.proxy_url or ""):
        parser.error("--proxy-url takes the http:// or https:// URL that `holderctl attach` printed")
    if not re.fullmatch(r"/[!-~]*", args.path):
        parser.error("--path must start with / and hold no spaces")
    if args.placeholder_env and not environ.get(args.placeholder_env):
        parser.error(f"the variable {args.placeholder_env} is not set")
    placeholder = (environ[args.placeholder_env] if args.placeholder_env else args.placeholder).strip()
    if not re.fullmatch(r"[!-~]+", placeholder):
        parser.error("the placeholder must be the one word that `holderctl attach` printed")
    return Remote(args.proxy_url.rstrip("/") + args.path, ("Authorization", f"Bearer {placeholder}"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mcp-http-bridge",
        description="Join an MCP client's stdio to a job's endpoint for a remote provider.",
    )
    parser.add_argument("--proxy-url", metavar="URL", help="`proxy_url` from `holderctl attach`")
    parser.add_argument("--path", default="/mcp", help="`path` from `holderctl attach` (default: /mcp)")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--placeholder", metavar="TEXT", help="`placeholder` from `holderctl attach`")
    source.add_argument("--placeholder-env", metavar="NAME", help="the variable that holds the placeholder")
    source.add_argument(
        "--child", action="store_true", help="run as a remote provider's child (the box does this)"
    )
    return parser


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        host = (url.hostname or "").encode("idna")
        usable = url.scheme in ("http", "https") and bool(host) and url.port != 0
    except ValueError:
        return False
    return usable and not re.search(r"[^!-~]|[@?#]", text)
