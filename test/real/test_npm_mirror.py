"""The real npm against a company's mirror."""

import base64
import json
import os
import subprocess
from urllib.parse import quote

import pytest
import trustme

from support.box import BIN
from support.package_index import NPM_MANIFEST, TARBALL, TARBALL_PATH, Quiet, tls_server, write_npm_provider
from tools import testbed

PASSWORD = "hunter2@/:hunter2"
PATH = "/Repository/npm_all"


@pytest.fixture
def mirror(tmp_path):
    """Its URL with the login. It serves nothing without."""

    class Handler(Quiet):
        def do_GET(self):
            release = {**NPM_MANIFEST, "dist": {"tarball": url + PATH + TARBALL_PATH}}
            listing = json.dumps({"name": "fake-server", "versions": {"1.0.0": release}}).encode()
            body = {f"{PATH}/fake-server": listing, PATH + TARBALL_PATH: TARBALL}.get(self.path)
            if (
                self.headers["Authorization"]
                != f"Basic {base64.b64encode(f'ann:{PASSWORD}'.encode()).decode()}"
            ):
                return self.reply(401, b"{}", "application/json")
            return self.reply(200 if body else 404, body or b"{}", "application/json")

    with tls_server(Handler, tmp_path / "ca.pem") as url:
        yield url.replace("://", f"://ann:{quote(PASSWORD, safe='')}@") + PATH


@pytest.fixture
def install(tmp_path, mirror):
    def run(npmrc="", changes=None, more=None, **env):
        directory = write_npm_provider(tmp_path)
        lock = json.loads((directory / "package-lock.json").read_text())
        lock["packages"]["node_modules/fake-server"] |= changes or {}
        lock["packages"] |= more or {}
        (directory / "package-lock.json").write_text(json.dumps(lock))
        (tmp_path / ".npmrc").write_text(npmrc)
        usual = {"BOX_NPM_REGISTRY": mirror, "BOX_CA_FILE": str(tmp_path / "ca.pem"), "HOME": str(tmp_path)}
        usual |= {"PATH": f"{testbed.node24()}:{os.defpath}", "npm_config_fetch_retries": "0"}
        argv = [BIN / "stdio-box", "install", "--provider-dir", directory, "--cache", tmp_path / "cache"]
        done = subprocess.run(argv, env=usual | env, capture_output=True, text=True, timeout=200)
        assert "hunter2" not in done.stderr + done.stdout
        return done.returncode, json.loads(done.stderr.splitlines()[-1])

    return run


def test_a_login_a_cafile_of_another_ca_and_a_missing_optional_package_do_not_stop_it(install, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    status, last = install("cafile=~/other.pem\n", {"optionalDependencies": {"fake-darwin": "1.0.0"}})
    assert status == 0, last


@pytest.mark.parametrize(
    "entry",
    [{}, {"version": "1.0.0", "integrity": f"sha512-{'A' * 86}==", "os": ["darwin"]}],
    ids=["stub", "whole"],
)
def test_nor_does_a_locked_optional_package_that_the_mirror_lacks(install, entry):
    more = {"node_modules/fake-darwin": {"optional": True, **entry}}
    status, last = install(changes={"optionalDependencies": {"fake-darwin": "1.0.0"}}, more=more)
    assert status == 0, last


def test_the_ca_of_an_npmrc_is_still_trusted_beside_that_of_the_box(install, tmp_path):
    trustme.CA().cert_pem.write_to_path(other := tmp_path / "other.pem")
    status, last = install('cafile = "${HOME}/ca.pem" ; ours\r\n', BOX_CA_FILE=str(other))
    assert status == 0, last


def test_a_wrong_login_is_named(install, mirror):
    status, last = install(BOX_NPM_REGISTRY=mirror.replace("ann:", "bob:"))
    assert (status, "E401" in last["message"], "login" in last["hint"]) == (3, True, True)


def test_a_failure_quotes_the_cause_and_no_usage(install):
    status, last = install(changes={"dependencies": {"alias": "npm:fake-server@1.0.0"}})
    assert status == 3 and "Missing: " in last["message"] and "--install-strategy" not in last["message"]
