"""The image with real servers, from their real indexes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from stdiobox.provider.loading import load_provider
from support.box import tool_request
from support.container_box import HOST_NETWORK, ContainerBox
from support.isolation import TOKENS
from support.package_index import Quiet, tls_server
from support.podman import CA_BUNDLE
from support.waiting import wait_for
from tools.testbed import CHECKOUT

PROVIDERS = CHECKOUT / "providers"
DATA_FILES = {"provider.yaml", "box.yaml", "tools.snapshot.json"}
DATA_FILES |= {"requirements.txt", "package.json", "package-lock.json"}
# Where this machine's own way to the indexes needs a private CA, the container needs it too.
TRUST = ("--volume", f"{CA_BUNDLE}:/etc/ssl/certs/ca-certificates.crt:ro")


def shipped(podman, image, home, name, *options, **env):
    command = load_provider(PROVIDERS / name).server.command
    env = {"BOX_PROVIDER_DIR": None, "BOX_COMMAND": command, **env}
    return ContainerBox(podman, image, home, PROVIDERS / name, *TRUST, *options, **env)


def test_the_image_holds_the_programs_and_only_the_providers_data(podman, image):
    script = """
        set -e; for program in stdio-box credsctl holderctl uv npm tini; do command -v $program >&2; done
        python -c 'import psycopg'; id box box-install box-slot-0 box-slot-1023 >&2
        cd /opt/box/packages; find . -type f; find /opt/box -name 'keystone-service.yaml'
    """
    found = podman("run", "--rm", "--entrypoint", "sh", image, "-c", script).stdout.split()
    expected = [path.relative_to(PROVIDERS) for path in PROVIDERS.glob("*/*") if path.name in DATA_FILES]
    assert sorted(map(Path, found)) == sorted(expected)


def test_a_first_start_installs_and_the_next_needs_no_network(podman, image, home):
    volumes = ("--volume", "first-store:/data", "--volume", "first-cache:/cache")
    arguments = {"timezone": "Asia/Tokyo"}
    box = shipped(podman, image, home, "time", *volumes, BOX_HOST=None)
    box.options += ("--publish", f"127.0.0.1:{box.port}:{box.port}")
    with box:
        box.account("time/tokyo", "default", **{load_provider(PROVIDERS / "time").fields[0].name: "UTC"})
        assert "+09:00" in box.call("get_current_time", arguments)["content"][0]["text"]
        health = box.get("/healthz").json()
        assert (health["isolation"], health["install"]["from_cache"]) == ("per_slot_uid", False)
        owners = box.execute("stat", "-c", "%u %a", "/data", "/cache", "/tmp/box").splitlines()
        assert owners == ["10001 700", "10002 755", "0 711"]
        podman("healthcheck", "run", box.id)
        assert box.events("install_progress")
        background = podman("exec", "--env", "BOX_DEBUG=1", box.id, "stdio-box", "debug-spawn")
        assert json.loads(background.stdout)["uid"] == 21024
        assert box.stop() == 0
        # The cache is carried to another volume, as for a host that never has a network.
        archive = ("-v", f"{home}:/carry", "-w", "/cache", image, "python", "-m", "tarfile")
        podman("run", "--rm", "-v", "first-cache:/cache", *archive, "-c", "/carry/cache.tar", ".")
        podman(
            "run", "--rm", "-v", "carried-cache:/cache", *archive, "--filter=tar", "-e", "/carry/cache.tar"
        )
        box.options = (
            "--volume",
            "first-store:/data",
            "--volume",
            "carried-cache:/cache",
            "--network",
            "none",
        )
        box.start()
        assert [event["from_cache"] for event in box.events("provider_installed")] == [True]
        answer = box.post_inside(*tool_request("get_current_time", arguments))
        assert "+09:00" in answer["result"]["content"][0]["text"]


def test_a_changed_hash_fails_the_install_with_exit_3(podman, image, home):
    lock = shutil.copytree(PROVIDERS / "time", home / "time") / "requirements.txt"
    before, name, after = lock.read_text().partition("\nmcp-server-time==")
    lock.write_text(before + name + re.sub(r"sha256:\w+", "sha256:" + "0" * 64, after, count=2))
    box = shipped(podman, image, home, "time", BOX_PROVIDER_DIR=home / "time")
    done = podman("run", "--rm", *box.run_arguments(), check=False)
    failure = json.loads(done.stderr.splitlines()[-1])
    assert (done.returncode, failure["event"]) == (3, "provider_install_failed")
    assert "Hash mismatch for `mcp-server-time" in failure["message"]


def test_a_missing_setting_exits_2(podman, image):
    done = podman("run", "--rm", image, check=False)
    assert done.returncode == 2 and "config error: BOX_COMMAND is required" in done.stderr


def test_the_compose_example_serves_as_it_is_written(podman, image, home):
    service = YAML().load(CHECKOUT / "tools/compose.yaml")["services"]["time"]
    options = ["--read-only", "--read-only-tmpfs=false"] * service["read_only"]
    options += [f"--tmpfs={path}" for path in service["tmpfs"]]
    options += [f"--volume=compose-{volume}" for volume in service["volumes"]]
    box = shipped(podman, image, home, "time", *HOST_NETWORK, **service["environment"])
    for name in service["secrets"]:
        (home / name).write_text(box.env.pop(f"BOX_{name.upper()}"))
        (home / name).chmod(0o600)
        options.append(f"--volume={home / name}:/run/secrets/{name}:ro")
    box.options += tuple(options)
    with box:
        box.account("time/shared", "default")
        assert not box.call("get_current_time", {"timezone": "UTC"}, aud="time").get("isError")
        assert box.get("/healthz").json()["isolation"] == "per_slot_uid"


@pytest.mark.parametrize(("name", "mount"), [("time", "/opt/box/provider"), ("tavily", None)])
def test_keystonectl_takes_a_snapshot(podman, image, home, name, mount):
    directory, mount = shutil.copytree(PROVIDERS / name, home / name), mount or f"/opt/box/packages/{name}"
    (directory / "tools.snapshot.json").unlink()
    done = podman(
        *("run", "--rm", *TRUST, "--entrypoint", "stdio-box", "-v", f"{directory}:{mount}:ro"),
        *("-e", f"BOX_PROVIDER_DIR={mount}", image, "snapshot-tools", "--out", "-"),
    )
    recorded = json.loads((PROVIDERS / name / "tools.snapshot.json").read_text())
    assert json.loads(done.stdout)["tools"] == recorded["tools"]


def test_keystonectl_lists_the_box_tools(podman, image):
    (line,) = podman("run", "--rm", "--entrypoint", "stdio-box", image, "box-tools").stdout.splitlines()
    assert len(names := json.loads(line)) == 14 and "creds_whoami" in names


@pytest.mark.parametrize("name", ["time", "tavily"])
def test_keystonectl_tries_the_install_as_a_plain_user(podman, image, home, name):
    copy = shutil.copytree(PROVIDERS / name, home / name)
    done = podman(
        *(
            "run",
            "--rm",
            *TRUST,
            "--user",
            "1234:1234",
            "-e",
            "HOME=/tmp/h",
            "-e",
            "npm_config_cache=/tmp/npm",
        ),
        *("-e", "UV_CACHE_DIR=/tmp/uv", "-v", f"{copy}:/providers/{name}", "-w", f"/providers/{name}"),
        *("--entrypoint", "stdio-box", image, "install", "--provider-dir", f"/providers/{name}"),
        *("--cache", "/tmp/cache"),
    )
    assert json.loads(done.stdout)["program"][0].startswith(f"/tmp/cache/{name}/")


def test_two_people_read_a_jira_issue_each_with_their_own_token(podman, image, home):
    seen = []

    class Jira(Quiet):
        def do_GET(self):
            seen.append((self.path.partition("?")[0], self.headers["Authorization"]))
            issue = {"id": "1", "key": "BOX-1", "fields": {"summary": "The lid sticks"}}
            answers = {"/rest/api/2/issue/BOX-1": issue, "/rest/api/2/myself": {"displayName": "Someone"}}
            body = answers.get(seen[-1][0], [] if "/field" in self.path else {})
            self.reply(200, json.dumps(body).encode(), "application/json")

    private = {"BOX_CA_FILE": home / "jira-ca.pem", "BOX_ALLOW_PRIVATE_URLS": "true"}
    with (
        tls_server(Jira, home / "jira-ca.pem") as url,
        shipped(podman, image, home, "atlassian", *HOST_NETWORK, **private) as box,
    ):
        for sub, token in TOKENS.items():
            box.account(f"atlassian/{sub[:3]}", f"user:{sub}", JIRA_URL=url, JIRA_PERSONAL_TOKEN=token)
        for number, (sub, token) in enumerate(TOKENS.items(), 1):
            seen.clear()
            result = box.call("jira_get_issue", {"issue_key": "BOX-1"}, sub=sub)
            assert "The lid sticks" in result["content"][0]["text"], box.log()
            # An account that was saved unchecked is checked after its first call.
            wait_for(lambda n=number: sum(row["sub"] == "box:health" for row in box.audit()) >= n)
            assert ("/rest/api/2/issue/BOX-1", f"Bearer {token}") in seen
            assert {authorization for _, authorization in seen} == {f"Bearer {token}"}
        health = box.get("/healthz").json()
        assert (health["isolation"], health["shield"]) == ("per_slot_uid", "enforced")
