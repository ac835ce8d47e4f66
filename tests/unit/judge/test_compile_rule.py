"""When cold compilations are taken, what they decide, and the limits on compiled counts."""

import pytest
from machines import Machine
from msgspec.structs import replace

from pytest_opprof.judge.evidence import Evidence, Failure, Rules, Sample
from pytest_opprof.judge.stopping import Take, next_sample
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.record import Conditions, Environment, Record
from pytest_opprof.model.timing import CompileTime
from pytest_opprof.model.work import Count, Row, Work

(PAIR,) = Machine(spread=0, jitter=0.001).pairs(1000)[:1]
REGION = Row("Torch-Compiled Region", 1)


def seconds(total_s, caches="cold"):
    return CompileTime(round(total_s * 1e6), 0, 0, caches)


def record(ops=(), counts=None, timed=True, **work):
    counts = {name: Count(n, n, n) for name, n in ({"graphs": 1} | (counts or {})).items()}
    work = Work(counts, [REGION, *ops], **{"compile_time": seconds(0.2, "warm"), **work})
    return Record(None, Conditions("cpu", 1), Environment(*"abcdef"), work, [PAIR.new] * timed)


def run(times_s, *, stored_s=(1,), rules=None, **fields):
    """The decision, and how many compilations it took. The old code takes 1 s; None fails."""
    baseline = record(cold_compiles=list(map(seconds, stored_s)))
    evidence = Evidence(test="t", record=record(), baseline=baseline, **fields)
    rules, taken = Rules(compile_time=True, **rules or {}), 0
    while need := next_sample(evidence, rules):
        paired = need.take in (Take.PAIR, Take.COLD_COMPILE_PAIR)
        if need.take in (Take.PAIR, Take.ALONE):
            sample = Sample(pair=PAIR) if paired else Sample(alone=PAIR.new)
        elif (time_s := times_s[min((taken := taken + 1), len(times_s)) - 1]) is None:
            sample = Sample(compile_failure="it crashed")
        else:
            sample = Sample(cold_compiles=[seconds(time_s), *[seconds(1)] * paired])
        evidence = evidence.add(sample)
    return decide(evidence, rules), taken


@pytest.mark.parametrize(
    ("times_s", "verdict", "pairs"),
    [
        ([1], "unchanged", 1),
        ([2, 1], "unchanged", 2),
        ([10], "regressed", 3),
        ([1.22], "inconclusive", 4),
        ([0.4], "improved", 3),
        ([None], "not_compared", 1),
        ([10, None], "not_compared", 2),
    ],
)
def test_pairs(times_s, verdict, pairs):
    decision, taken = run(times_s, old_side="source")
    assert (decision.result.verdict, taken) == (verdict, pairs)


@pytest.mark.parametrize(
    ("times_s", "verdict", "processes"),
    [
        ([1.1], "unchanged", 1),
        ([3, 1], "unchanged", 2),
        ([1.8], "inconclusive", 3),
        ([3], "regressed", 3),
    ],
)
def test_stored_times(times_s, verdict, processes):
    decision, taken = run(times_s)
    assert (decision.result.verdict, taken) == (verdict, processes)


def test_sampling_ends_when_the_old_side_is_lost_part_way():
    evidence = Evidence(test="t", record=record(), baseline=record(), old_side="source")
    pair = Sample(pair=PAIR, cold_compiles=[seconds(2), seconds(1)])
    evidence = evidence.add(pair).add(Sample(failure=Failure("old side", "it is gone")))
    assert next_sample(evidence, Rules(compile_time=True)) is None


@pytest.mark.parametrize(
    ("budgets", "verdict"), [({}, "not_compared"), ({"budget_compile_us": 9e6}, "not_compared")]
)
def test_a_run_with_no_further_processes_is_no_quiet_pass(budgets, verdict):
    evidence = Evidence(test="t", record=record(), baseline=record())
    assert decide(evidence, Rules(compile_time=True, budgets=budgets)).result.verdict == verdict


def test_a_baseline_without_a_cold_time_is_no_quiet_pass():
    assert run([1], stored_s=())[0].result.verdict == "not_compared"
    decision, _ = run([1], stored_s=(), rules={"update": True}, same_code=True)
    assert len(decision.store.work.cold_compiles) == 3


@pytest.mark.parametrize("rules", [{}, {"update": True}, {"budgets": {"budget_compile_us": 2e6}}])
def test_the_baselines_own_code_is_not_compiled_again(rules):
    decision, taken = run([9], same_code=True, rules=rules)
    assert (decision.result.verdict, decision.store, taken) == ("unchanged", None, 0)


@pytest.mark.parametrize(
    ("times_s", "verdict"),
    [([1], "unchanged"), ([3, 1], "unchanged"), ([3], "over_budget"), ([None], "not_compared")],
)
def test_a_budget_holds_the_cold_time(times_s, verdict):
    rules = {"budgets": {"budget_compile_us": 2e6}, "tolerances": {"compile_us": None}}
    result = run(times_s, rules=rules)[0].result
    assert (result.verdict, result.fails) == (verdict, verdict != "unchanged")


@pytest.mark.parametrize(("caches", "noted"), [("warm", True), ("cold", False)])
def test_a_much_longer_compilation_is_noted_if_the_caches_were_alike(caches, noted):
    evidence = Evidence(test="t", record=record(compile_time=seconds(5, caches)), baseline=record())
    notes = decide(evidence, Rules()).result.notes
    assert any("compile_time=True" in note for note in notes) == noted


def judge_work(old, new):
    old, new = (replace(one, samples=[]) for one in (old, new))
    return decide(Evidence(test="t", record=new, baseline=old), Rules()).result


def test_compiling_what_was_eager_is_no_regression():
    kernel, mm = Row("cpp_fused_relu", 1, compiled="generated"), Row("aten::mm", 2)
    old = record([kernel, mm], {"compiled_kernels": 1})
    new = record([kernel, replace(mm, compiled="external")], {"compiled_kernels": 3})
    assert judge_work(old, new).verdict == "unchanged"


def test_a_new_product_is_not_called_a_broken_fusion():
    mm = Row("aten::mm", 1, flops=8, source="m.py:3", code="x @ w", compiled="external")
    old = record([mm], {"compiled_kernels": 1})
    new = record([mm, replace(mm, source="m.py:4", code="x @ v")], {"compiled_kernels": 2})
    assert judge_work(old, new).causes == ["more kernels run at m.py:4: 1 kernel became 2"]


def test_an_older_baseline_does_not_make_kernels_look_new():
    old = record()
    del old.work.counts["graphs"]
    new = record([Row("cpp_fused_relu", 1, compiled="generated")], {"compiled_kernels": 1})
    result = judge_work(old, new)
    assert (result.verdict, result.notes, result.culprits) == ("unchanged", [], [])


@pytest.mark.parametrize(
    ("caches", "pairs", "noted"), [("warm", [], True), ("cold", [], False), ("warm", [PAIR], False)]
)
def test_a_first_call_is_set_only_against_one_that_met_the_same_caches(caches, pairs, noted):
    old, new = record(), record(compile_time=seconds(0.2, caches))
    old.samples, new.samples = ([replace(PAIR.new, first_call_us=us)] for us in (1e6, 20e6))
    evidence = Evidence(test="t", record=new, baseline=old, pairs=pairs, old_side="source")
    assert any("first call" in note for note in decide(evidence, Rules()).result.notes) == noted
