"""A box's operations listener."""

import httpx

from support.waiting import free_port

TOKEN = "ops-" + "o" * 32


def settings():
    return {"BOX_OPS_PORT": free_port(), "BOX_OPS_TOKEN": TOKEN}


def get(box, path, token=TOKEN):
    url = f"http://127.0.0.1:{box.env['BOX_OPS_PORT']}{path}"
    return httpx.get(url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60)


def metrics(box):
    samples = (line.rpartition(" ") for line in get(box, "/metrics").text.splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in samples}
