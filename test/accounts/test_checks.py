import pytest

from stdiobox.provider.loading import ProviderError, find_provider, load_provider
from support import providers
from support.desk import DESCRIPTOR, Desk, web_fields
from support.web_vendor import Vendor

SIGN_IN = b"<html>Sign in</html>"
ANONYMOUS = {"type": "anonymous", "name": "Anonymous"}


@pytest.mark.parametrize(
    ("status", "reply", "rule", "expected"),
    [
        (200, {"name": "Ann"}, None, "ok"),
        (200, {"name": None}, None, "ok"),
        (200, SIGN_IN, None, "unreachable"),
        (200, {"ok": False}, None, "unreachable"),
        (200, ["name"], None, "unreachable"),
        (200, {"ok": False}, {"require": {"ok": True}}, "did not accept"),
        (200, {"ok": 1, "name": "Ann"}, {"require": {"ok": True}}, "did not accept"),
        (200, {"ok": True, "name": "Ann"}, {"require": {"ok": True}}, "ok"),
        (200, b"", {"require": {"ok": True}}, "unreachable"),
        (200, ANONYMOUS, {"url": "{FAKE_URL}/me", "reject": {"type": "anonymous"}}, "did not accept"),
        (200, ANONYMOUS, {"require_keys": ["id"]}, "did not accept"),
        (401, {}, None, "did not accept"),
        (429, {}, None, "is having trouble"),
        (502, SIGN_IN, None, "is having trouble"),
    ],
)
def test_a_check_says_only_what_the_vendor_said(tmp_path, status, reply, rule, expected):
    box_yaml = rule and {"schema_version": 1, "checks": [rule]}
    with (
        Vendor(lambda each: each.reply(reply, status), names=()) as vendor,
        Desk(tmp_path, box_yaml=box_yaml) as desk,
    ):
        file = desk.env_file(**web_fields(vendor), FAKE_TOKEN="some-token")
        printed = desk.json("profile", "import", "fake/ann", "--from-file", file)
        if expected in ("ok", "unreachable"):
            assert printed["result"]["check"] == expected
        else:
            assert (printed["code"], desk.profile("ann")) == (1, None)
            assert expected in printed["error"]["message"]


@pytest.mark.parametrize(
    ("box_yaml", "words"),
    [
        ({"checks": [{"url": "{FAKE_URL}/you"}]}, "as in one of the checks: {FAKE_URL}/me"),
        ({"fields": {"FAKE_TOKN": {"label": "Token"}}}, "FAKE_TOKEN"),
        ({"fields": {"FAKE_TOKEN": {"help_url": "javascript:alert(1)"}}}, "help_url"),
        ({"fields": {"FAKE_TOKEN": {"help_url": "https://a.example/{FAKE_TOKEN}"}}}, "secret"),
    ],
)
def test_a_rule_that_fits_nothing_is_an_error(tmp_path, box_yaml, words):
    with pytest.raises(ProviderError) as caught:
        load_provider(
            providers.write_provider(tmp_path, box_yaml={"schema_version": 1, **box_yaml}, **DESCRIPTOR)
        )
    assert words in str(caught.value)


def test_confluence_rejects_its_anonymous_user():
    checks = [
        each for variant in load_provider(find_provider("atlassian")).variants for each in variant.checks
    ]
    confluence = [each for each in checks if "CONFLUENCE" in each.url]
    assert confluence and all(each.reject == (("type", "anonymous"),) for each in confluence)
