import json

import pytest

from stdiobox.provider.loading import load_provider
from support.descriptors import changed, descriptor, problems, remote_descriptor, write

ENTRY = {"variant": "token", "field": "TOKEN", "issuer": "{SITE}"}
BY_HAND = {"issuer": None, "authorize_url": "https://a.test/authorize", "token_url": "https://a.test/token"}


def with_entries(parent, data, *changes):
    entries = [{key: value for key, value in (ENTRY | each).items() if value is not None} for each in changes]
    directory = write(parent, data)
    (directory / "box.yaml").write_text(json.dumps({"schema_version": 1, "oauth": entries}))
    return directory


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"variant": "tokn"}, "oauth[0].variant: there is no variant 'tokn'; did you mean token?"),
        ({"field": "SITE"}, "must be a secret field"),
        ({"field": "OTHER"}, "is not declared"),
        ({"issuer": None}, "needs issuer, or authorize_url and token_url"),
        ({"issuer": "{TOKEN}"}, "secret field TOKEN cannot be used here"),
        ({"issuer": "gitea.example.com"}, "must be an http(s) URL"),
        ({"issuer": "{SITE}/?a=b"}, "has no query"),
        ({"token_url": "https://a.test/token"}, "but not both"),
        (BY_HAND | {"token_url": None}, "go together"),
        ({"authorize_params": {"redirect_uri": "https://a.test"}}, "the box sets redirect_uri itself"),
        ({"scopes": "read write"}, "oauth[0].scopes"),
        ({"client_auth": "post"}, "oauth[0].client_auth"),
        ({"scope": ["a"]}, "did you mean scopes?"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, change, words):
    assert words in "\n".join(problems(with_entries(tmp_path, descriptor(), change)))


def test_a_variant_has_one_entry_and_one_secret(tmp_path):
    assert "has an entry already" in problems(with_entries(tmp_path, descriptor(), {}, {}))[0]
    two = changed(changed(descriptor(), "fields.2.secret", True), "variants.0.fields.2", "TEAM")
    assert "also has TEAM" in "\n".join(problems(with_entries(tmp_path, two, {})))


def test_a_remote_provider_needs_no_address(tmp_path):
    (entry,) = load_provider(with_entries(tmp_path, remote_descriptor(), {"issuer": None})).oauth
    assert entry.addresses == ["{SITE}/mcp"]
