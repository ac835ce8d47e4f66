"""The table of Python functions."""

import runpy

import pytest

from pytest_opprof.record.explain.functions import profile_functions
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.stepper import CallStepper


def test_equal_functions_in_two_files_stay_apart(tmp_path):
    def load(name):
        (tmp_path / name).write_text("def run():\n    return 1\n")
        return runpy.run_path(str(tmp_path / name))["run"]

    first, second = load("first.py"), load("second.py")
    stepper = CallStepper(lambda: (first(), first(), second()))
    with pytest.raises(StopIteration) as end:
        next(profile_functions(stepper, 1, UserCode(tmp_path)))
    calls = {one.source: one.calls for one in end.value.value.functions if one.name == "run"}
    assert calls == {"first.py:1": 2, "second.py:1": 1}
