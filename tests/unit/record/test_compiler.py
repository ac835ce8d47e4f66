"""Reads torch's compilation records, as torch 2.13 words them and as an older one lacks them."""

import json
from types import SimpleNamespace

import pytest

from pytest_opprof.model.timing import CompileTime
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.torch_private.dynamo import add_up
from pytest_opprof.record.torch_private.inductor import parse_provenance
from pytest_opprof.record.torch_private.recompiles import describe_recompile

FORWARD = {
    "dynamo_cumulative_compile_time_us": 100,
    "aot_autograd_cumulative_compile_time_us": 90,
    "inductor_cumulative_compile_time_us": 70,
}
BACKWARD = {"backward_cumulative_compile_time_us": 12, "inductor_cumulative_compile_time_us": 10}
HIT, MISS = {"aotautograd_local_cache_hit_count": 1}, {"inductor_fx_local_cache_miss_count": 1}


@pytest.mark.parametrize(
    ("first", "second", "caches"),
    [(MISS, MISS, "cold"), (HIT, {}, "warm"), (HIT, MISS, "partly warm"), ({}, {}, None)],
)
def test_stages_add_up(first, second, caches):
    records = [SimpleNamespace(**FORWARD, **first), SimpleNamespace(**BACKWARD, **second)]
    assert add_up(records) == CompileTime(10, 22, 80, caches)


def test_a_record_without_times_is_not_zero():
    assert add_up([SimpleNamespace()]) is None


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (
            "0/0: n == 3  # if n > 2:  # my src/m.py:41 in f\nmore",
            "f (m.py:40): n == 3 no longer holds at m.py:41",
        ),
        ("0/1: tensor 'x' size mismatch", "f (m.py:40): tensor 'x' size mismatch"),
        (None, "f (m.py:40)"),
    ],
)
def test_a_recompile_names_its_guard(reason, expected):
    frame = SimpleNamespace(
        co_name="f", co_filename="/m.py", co_firstlineno=40, recompile_reason=reason
    )
    assert describe_recompile(frame) == expected


@pytest.mark.parametrize(("line", "expected"), [(2, [("cpp_fused_sin_0", {"m.py:2"})]), (1, None)])
def test_lines_from_the_cache_must_still_hold_their_code(tmp_path, line, expected):
    (file := tmp_path / "m.py").write_text("y = f(x)\nreturn x.sin()\n")
    stack = f'  File "{file}", line 1, in g\n    y = f(x)\n'
    stack += f'  File "{file}", line {line}, in f\n    return x.sin()\n'
    assert (
        parse_provenance(json.dumps({"cpp_fused_sin_0:1": [stack]}), UserCode(tmp_path)) == expected
    )
