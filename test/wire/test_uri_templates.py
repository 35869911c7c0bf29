import pytest

from stdiobox.wire.uri_templates import MAX_URI_CHARS, fits


@pytest.mark.parametrize(
    ("template", "fitting", "others"),
    [
        (
            "a://x/{id}/data",
            ["a://x/1/data", "a://x/%2F/data"],
            ["a://x//data", "a://x/1/2/data", "a://x/1/data/"],
        ),
        ("file:///docs/{+path}", ["file:///docs/a/b..c"], ["file:///docs/../etc", "file:///docs/a/%2E%2e"]),
        ("a://{path*}", ["a://b/c"], ["b://b/c", "a://", "a://b\n"]),
        ("a://x{/path*}{?q,r}", ["a://x", "a://x/b/c?q=1&r=/../", "a://x?q="], ["a://xy", "a://x#f"]),
        ("a://{name}.{ext}", ["a://b.c.d"], ["a://bc"]),
    ],
)
def test_a_uri_fits_the_templates_that_can_expand_to_it(template, fitting, others):
    assert [uri for uri in fitting + others if fits(template, uri)] == fitting


def test_a_template_that_would_make_a_regular_expression_backtrack_is_answered():
    assert not fits("{+a}" * 20 + "!", "x" * MAX_URI_CHARS)
