"""Traces of steps whose kernels are known, from a real GPU."""

import json
from pathlib import Path

import pytest

from pytest_opprof import cli

FOLDER = Path(__file__).parents[2] / "fixtures/h100"


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("triton", 1), ("inductor", 1), ("graph", 8), ("reduce_overhead", 9), ("pinned_copy", 1)],
)
def test_each_step_has_all_its_kernels(summary, name, kernels):
    events = json.loads((path := FOLDER / f"{name}.json").read_text())["traceEvents"]
    found = summary(path)
    assert [step["kernel_count"] for step in found["steps"]] == [kernels] * 3
    kernels_us = sum(event["dur"] for event in events if event.get("cat") == "kernel")
    assert sum(step["kernel_time_us"] for step in found["steps"]) == pytest.approx(kernels_us)


def test_a_copy_from_pageable_memory_is_named(capsys):
    old, new = (str(FOLDER / f"{kind}_copy.json") for kind in ("pinned", "pageable"))
    assert cli.main(["diff", old, new]) == 1
    assert "Pageable -> Device" in capsys.readouterr().out
