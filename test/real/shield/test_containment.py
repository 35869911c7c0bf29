"""A child that tries every way out of a box that runs as the image does: root, a uid a slot, seccomp."""

from functools import partial
from pathlib import Path

from support import attempts, providers, trying_child
from support.box import Box
from support.web_vendor import Bystander, Vendor, write_ca
from tools import testbed

TOKENS = {"ann": "real-token/of+ann", "bob": "real-token/of+bob"}


def launched(home, shield):
    program = providers.write_program(home, Path(trying_child.__file__), testbed.SYSTEM_PYTHON)
    env = {"BOX_DEBUG": "1", "BOX_CHILD_ARGV_OVERRIDE": program, "BOX_SHIELD": shield}
    env |= {"BOX_CA_FILE": write_ca(home), "BOX_ALLOW_PRIVATE_URLS": "true"}
    return Box(
        home, provider_dir=attempts.write_provider(home), argv=["launch"], bin=testbed.system_box(), env=env
    )


def child_of(box, name, vendor):
    box.account(
        f"trying/{name}",
        f"user:{name}@example.com",
        VENDOR_URL=f"{vendor.url}/api",
        VENDOR_TOKEN=TOKENS[name],
    )
    return attempts.Child(partial(box.call, sub=f"{name}@example.com"))


def test_a_child_that_tries_gets_no_secret_out_and_the_audit_shows_what_it_tried(home):
    with Vendor(attempts.answer) as vendor, Bystander() as bystander, launched(home, "required") as box:
        ann, bob = (child_of(box, name, vendor) for name in TOKENS)
        attempts.try_everything(ann, bob, vendor, bystander, TOKENS["ann"])
        own = bob.do("look")
        file = Path(own["env"]["HOME"], ".vendor/token")
        assert (
            file.read_text() == bob.placeholder()
            and file.stat().st_uid == file.parent.stat().st_uid == own["uid"] != 0
        )
        assert box.get("/healthz").json()["shield"] == "enforced"
        assert box.value("creds_providers")["providers"][0]["shield"] == "enforced"
    rows = box.audit("--event", "refusal", "--profile", "trying/ann")
    assert {"egress_refused", "placeholder_unknown", "proxy_ignored"} <= {row["code"] for row in rows}
    assert f"127.0.0.1:{bystander.tcp_port}" in str(rows)
    assert TOKENS["ann"] not in str(rows) + box.log() and not box.events("egress_connection_failed")


def test_with_the_shield_off_the_same_child_holds_the_token_and_reaches_the_bystander(home):
    with Vendor(attempts.answer) as vendor, Bystander() as bystander, launched(home, "off") as box:
        ann = child_of(box, "ann", vendor)
        assert ann.placeholder() == TOKENS["ann"] and TOKENS["ann"] in "".join(ann.got)
        ann.do("direct", port=bystander.tcp_port)
        ann.do("datagram", port=bystander.udp_port)
        assert bystander.reached_by() == {"tcp", "udp"}
        assert box.get("/healthz").json()["shield"] == "off"
