import json

from stdiobox.store.records import AuditRow


def test_rows_are_exported_by_id_from_any_row_on(desk):
    with desk.store.append() as tx:
        for second, sub in (3, "ann@example.com"), (1, "Bob@example.com"), (2, "ann@example.com"):
            tx.audit.add(AuditRow("call", "ok", sub, tool="a\nb", at=f"2999-01-01T00:00:0{second}Z"))

    def ids(*options):
        return [
            json.loads(line)["id"] for line in desk.credsctl("audit", "--jsonl", *options).out.splitlines()
        ]

    assert (ids(), ids("--after", 1), ids("--after", 3)) == ([1, 2, 3], [2, 3], [])
    assert (ids("--sub", "user:Ann@example.com"), ids("--sub", "bob@example.com")) == ([1, 3], [2])
    assert [row["id"] for row in desk.result("audit", "--after", 2)["events"]] == [3]
    assert desk.failure("audit", "--follow") == desk.failure("audit", "--after", "x") == (2, "usage")
