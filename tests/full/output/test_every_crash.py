"""The failures and kills of tests/output/test_crashes.py, at every moment. This takes time."""

# ruff: noqa: F811
import pytest

from tests.commands.test_to_easylm import fail_import_in_turn
from tests.output.test_crashes import fail_calls_in_turn, kill_and_resume, new, old  # noqa: F401


@pytest.mark.parametrize(
    ("old", "fatal"), [("empty", False), ("same names", True), ("single file", False)], indirect=["old"]
)
def test_every_call_fails_in_turn(out, old, new, fatal):
    assert fail_calls_in_turn(out, old, new, fatal, step=1) == {0, 1, 2, 3}


@pytest.mark.parametrize(("call", "nth"), [("pwrite", 15), *(("replace", nth) for nth in range(1, 12, 2))])
def test_a_killed_process(cli, out, old, new, call, nth):
    kill_and_resume(cli, out, old, new, call, nth)


@pytest.mark.parametrize("fatal", [False, True])
def test_every_call_of_an_import_fails_in_turn(tmp_path, monkeypatch, fatal):
    assert len(fail_import_in_turn(tmp_path, monkeypatch, fatal, step=1)) >= 4
