from stdiobox.front.auth.gate import Bearer
from stdiobox.secret import Secret

TOKEN = "t" * 32


def test_a_token_that_was_set_with_a_line_end_matches_the_header_without_one():
    bearer = Bearer(Secret(f"{TOKEN}\n"))
    assert bearer.accepts(f"Bearer {TOKEN}")
    assert not bearer.accepts(f"Bearer {TOKEN[:-1]}")
