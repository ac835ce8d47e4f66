from hypothesis import given
from hypothesis import strategies as st

from pytest_opprof.report.wrapping import WIDTH, fit_to_width


@given(st.lists(st.sampled_from(["word", "a.py:3", "it;", "end.", "Next", "  ", "x" * 40])))
def test_no_word_is_lost_and_each_line_fits(words):
    lines = fit_to_width(text := " ".join(words), "  ")
    assert " ".join(lines).split() == text.split()
    assert all(len(line) <= WIDTH for line in lines)


def test_a_command_stays_whole():
    command = "pytest --opprof-update " + "'a b; c' " * 20
    assert fit_to_width(f"accept: {command}") == ["accept:", f"      {command}"]
