"""Whatever a token endpoint answers, the box ends with a refusal or with a grant that it can store."""

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from stdiobox.accounts.oauth import messages
from stdiobox.accounts.oauth.grant import Grant
from stdiobox.egress.client import Fetched
from stdiobox.refusals import Refusal
from stdiobox.secret import Secret

GRANT = Grant("web", "TOKEN", {}, "", Secret("old-access"), Secret("old-refresh"), 100, 200, "read")
KEYS = st.sampled_from(["access_token", "refresh_token", "expires_in", "scope", "error", "error_description"])
TEXT = st.text(st.characters(exclude_categories=()), max_size=8) | st.sampled_from(["nan", "1e999", "-1"])
VALUES = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | TEXT | st.lists(TEXT)
BODIES = st.binary() | st.dictionaries(KEYS, VALUES).map(lambda reply: json.dumps(reply).encode())


@given(st.sampled_from([200, 302, 400, 429]), BODIES, st.binary(max_size=12))
def test_no_reply_leaves_a_grant_that_cannot_be_stored_or_refreshed(status, body, retry_after):
    with suppress(Refusal):
        reply = messages._accepted(
            Fetched(status, [(b"Retry-After", retry_after)], body), [GRANT.refresh_token]
        )
        grant = GRANT.refreshed(messages._tokens(reply), 150)
        assert Grant.from_bytes(grant.to_bytes()) == grant
        assert grant.access_token and grant.refresh_token and grant.scope == "read"
