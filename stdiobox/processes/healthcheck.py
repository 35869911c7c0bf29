"""The image's health check: exits 0 when this container's `/healthz` answers 200."""

import os
import sys
from http.client import HTTPConnection, HTTPException

TIMEOUT_SECONDS = 4
_LOOPBACK_OF = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def problem() -> str | None:
    host, port = os.environ.get("BOX_HOST", "").strip(), os.environ.get("BOX_PORT", "").strip()
    try:
        connection = HTTPConnection(_LOOPBACK_OF.get(host, host), int(port or 8081), timeout=TIMEOUT_SECONDS)
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, HTTPException, ValueError) as error:
        return f"/healthz did not answer: {error}"
    return None if status == 200 else f"/healthz answered {status}"


if __name__ == "__main__":
    sys.exit(problem())
