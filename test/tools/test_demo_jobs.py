from tools import demo_jobs


def test_the_demo_shows_a_result_a_refusal_and_a_masked_leak(capsys):
    assert demo_jobs.main() == 0
    shown = capsys.readouterr().out
    assert "HELLO FROM JOB-1" in shown and "error 1003 (parent_path)" in shown
    assert "-> token *** password ***" in shown
