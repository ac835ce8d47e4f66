"""Regressions that a median of a few steps on one thread would not show."""

import json
import random
import re
import subprocess

import pytest
from project import STEP

from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.work_gate import compare_work
from pytest_opprof.model.work import Count, Series, Work

WORK_ONLY = "--opprof-work-only"
MM_FLOPS = 2 * 32**3
TEMPLATE = """
import collections, itertools, random, threading, numpy
from concurrent.futures import ThreadPoolExecutor
x, kept, CHANGED = torch.ones(32, 32), [], bool(setting("CHANGED", 0))

def mm(count=1):
    for _ in range(count):
        x @ x

def test_step(opprof):
    numbers, pool, ring = itertools.count(), ThreadPoolExecutor(1), collections.deque(maxlen=9)

    def step():
        n = next(numbers)
        spend(1000)
        if CHANGED:
            {new}
        else:
            {old}

    with pool:
        opprof(step)
"""
NEW_LINE = "test_it.py:21"


def compare(project, old, new, *args, **keywords):
    project.write(TEMPLATE.format(old=old, new=new))
    assert project.update(*args).only["stored"]
    return project.check(*args, CHANGED=1, **keywords)


@pytest.mark.parametrize(
    ("old", "new", "metric"),
    [
        ("mm()", "mm(10), torch.fft.fft(x[0])", "flops"),
        ("mm()", "mm(1 if n % 5 else 41)", "flops"),
        ("mm()", "mm(1 if n % 20 else 2)", "flops"),
        ("mm(1 if n % 10 else 9)", "mm(1 if n % 4 else 9)", "flops"),
        ("mm(random.randint(1, 3))", "mm(random.randint(1, 3) + 8 * (n % 2))", "flops"),
        ("mm(1 + n**2 % 37)", "mm(2 + n**2 % 37)", "flops"),
        ("mm()", "mm(), n % 10 or x[0, 0].item()", "syncs"),
        (
            "y = x.repeat(16, 16)",
            "y = x.repeat(16, 16); n % 10 or kept.append(y)",
            "retained_bytes",
        ),
        ("mm()", "pool.submit(mm, 4)", "flops"),
        ("mm()", "mm(), pool.submit(mm).result()", "flops"),
        ("mm()", "threading.Thread(target=mm, args=[4]).start()", "flops"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_more_work_fails(project, old, new, metric):
    random.seed(0)
    run = compare(project, old, new, WORK_ONLY)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (1, "regressed", metric)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mm(1 if n % 5 else 41)", "mm(1 if (n + 2) % 5 else 41)"),
        ("mm(9)", "mm(1 if n % 5 else 41)"),
        ("mm(random.randint(1, 9))", "mm(random.randint(1, 9))"),
        ("mm()", "mm(40 if n == 17 else 1)"),
        ("mm(n // 8)", "mm(n // 8)"),
        ("pool.submit(mm).result()", "mm()"),
        ("mm()", "mm(), ring.append(bytes(200_000))"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_work_that_only_varies_passes(project, old, new):
    random.seed(0)
    assert compare(project, old, new, WORK_ONLY).only["verdict"] == "unchanged"


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5])
def test_random_steps_raise_no_alarm(chance):
    draw = random.Random(chance)

    def work():
        flops = [41 if draw.random() < chance else 1 for _ in range(63)]
        return Work(
            {"flops": Count(*sorted(flops[:3]))},
            watched_steps=24,
            series=Series(42, {"flops": flops[3:]}),
        )

    assert not any(compare_work(work(), work(), Rules()) for _ in range(1000))


def test_a_periodic_step_has_its_line_and_is_held_to_the_budget(project):
    run = compare(
        project,
        "mm()",
        "mm(), n % 10 or x.mv(x[0].repeat(1)) @ x",
        WORK_ONLY,
        "-o",
        "opprof_budget_flops=65536",
    )
    assert run.only["verdict"] == "over_budget"
    assert {culprit["source"] for culprit in run.only["culprits"]} == {NEW_LINE}


def test_a_baseline_that_lacks_the_new_counts_stays_green(project):
    step = "mm(1 if n % 10 else 41), pool.submit(mm).result(), kept.append(bytes(99_000))"
    project.write(TEMPLATE.format(old="mm()", new=f"{step}, n % 10 or spend(20_000)"))
    project.update()
    baseline = json.loads(project.baseline_file().read_text())
    (record,) = baseline["measurements"]
    del record["work"]["watched_steps"], record["work"]["in_threads"]
    del record["work"]["counts"]["host_retained_bytes"]
    project.baseline_file().write_text(json.dumps(baseline))
    assert project.check(CHANGED=1).only["verdict"] == "unchanged"


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("period", [5, 10])
@pytest.mark.slow(but_first_case=True)
def test_a_slow_step_now_and_then_fails_by_the_mean(project, period, paired):
    source = TEMPLATE.format(old="pass", new=f"n % {period} or spend(11_000)")
    project.write(source)
    project.update()
    project.write(source.replace("if CHANGED", "if True") if paired else source)
    result = project.check(CHANGED=int(not paired), runs=1 + paired).only
    assert (result["verdict"], result["metric"]) == ("regressed", "mean_us")
    assert result["change"] == pytest.approx(11 / period, rel=0.02)
    assert result["time_us"] == pytest.approx(result["baseline_us"], rel=0.02)


def test_every_second_step_being_slow_cannot_hide_between_the_turns(project):
    source = TEMPLATE.format(old="pass", new="n % 2 or spend(11_000)")
    project.write(source)
    project.update()
    project.write(source.replace("if CHANGED", "if True"))
    result = project.check(runs=2).only
    assert (result["verdict"], result["mean_us"]) == ("regressed", pytest.approx(6500, rel=0.01))


@pytest.mark.parametrize(("step_us", "flags"), [(200_000, []), (1, ["-o", "opprof_max_steps=40"])])
def test_a_buffer_that_fills_is_no_leak_however_slow_or_few_the_steps(project, step_us, flags):
    step = f"ring.append(x.repeat(16, 16)), spend({step_us})"
    project.write(TEMPLATE.format(old=step, new=step).replace("maxlen=9", "maxlen=20"))
    assert project.check(*flags).only["retained_bytes"] == 0


def test_an_old_baseline_is_held_to_the_steps_that_it_counted():
    old = Work({"flops": Count(100, 110, 120)})
    series = Series(40, {"flops": [40, 220] * 30}, {"flops": Count(200, 220, 240)})
    new = Work({"flops": Count(40, 220, 240)}, watched_steps=24, series=series)
    assert [check.metric for check in compare_work(old, new, Rules())] == ["flops"]


def test_a_slow_step_that_was_always_there_is_unchanged(project):
    step = "spend(50_000 if n % 8 else 400_000)"
    result = compare(project, step, step).only
    assert result["verdict"] == "unchanged"
    assert result["mean_us"] == pytest.approx(94_750, rel=0.01)


def test_a_slow_step_among_steps_that_are_all_slow_fails_by_the_mean(project):
    source = TEMPLATE.format(old="spend(400_000)", new="spend(400_000 if n % 4 else 2_000_000)")
    project.write(source)
    project.update()
    project.write(source.replace("if CHANGED", "if True"))
    result = project.check(runs=2).only
    assert (result["verdict"], result["metric"]) == ("regressed", "mean_us")


def test_time_saved_up_for_a_later_step_is_no_gain(project):
    assert compare(project, "spend(4000)", "n % 5 or spend(20_000)").only["verdict"] == "unchanged"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("spend(9000)", "threading.Timer(0.005, int).start()"),
        ("spend(9000), mm()", "(t := threading.Thread(target=int)).start(), t.join()"),
    ],
)
def test_work_that_vanished_while_other_threads_ran_is_no_gain(project, old, new):
    result = compare(project, old, new).only
    assert (result["verdict"], "other threads" in result["reason"]) == ("not_compared", True)


def test_a_slower_first_call_is_said_and_can_have_a_budget(project):
    run = compare(project, "pass", "n or spend(2e6)")
    assert (run.ret, run.only["first_call_us"]) == (0, pytest.approx(2e6, rel=0.01))
    assert re.search(r"the first call took 2[.\d]* s, and \S+ .s before", run.text)
    run = project.check("-o", "opprof_budget_first_call_us=1e6", CHANGED=1)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (1, "over_budget", "first_call_us")


@pytest.mark.parametrize("new", ["mm(1 if n else 50)", "n or [x + 1 for _ in range(50)]"])
def test_a_test_that_measures_a_cache_is_told_so(project, new):
    """In processes of their own, since one that has used torch.compile gives no such note."""
    run = compare(project, "mm()", new, WORK_ONLY, subprocess=True)
    assert "this test measures a cache" in run.text
    assert "measures a cache" not in project.check(WORK_ONLY, subprocess=True).text


@pytest.mark.parametrize(
    "leak", ["kept.append(bytes(200_000))", "n % 4 or kept.append(numpy.ones(100_000))"]
)
def test_a_leak_on_the_python_heap_fails_with_its_line(project, leak):
    result = compare(project, "pass", leak).only
    assert (result["metric"], result["host_retained_bytes"]) == ("host_retained_bytes", 200_000)
    assert (result["fails"], result["culprits"][0]["source"]) == (True, NEW_LINE)


def test_added_operators_are_listed_though_nothing_fails(project):
    run = compare(project, "mm()", "mm(), x.tril()", WORK_ONLY, "--opprof-markdown=out.md")
    line = f"operators added: aten::tril (+1, {NEW_LINE})"
    assert (run.ret, line in run.text) == (0, True)
    assert line in (project.path / "out.md").read_text()


@pytest.mark.parametrize(
    ("file", "name"), [("test_it.py", "test_product"), ("new/test_b.py", "test_step")]
)
def test_a_renamed_test_is_pointed_at_its_baseline(project, file, name):
    source = TEMPLATE.format(old="mm()", new="mm(8)")
    project.write(source + "def test_other(opprof): opprof(mm)")
    project.update(WORK_ONLY)
    project.write("def test_other(opprof): pass")
    project.write(source.replace("test_step", name) + "def test_other(opprof): opprof(mm)", file)
    run = project.check(WORK_ONLY, f"{file}::{name}", CHANGED=1)
    assert "was probably test_it.py::test_step, and has regressed since: FLOPs" in run.text
    command = run.only["notes"][-1].partition("over: ")[2]
    subprocess.run(command, shell=True, check=True, cwd=project.path)
    assert project.check(WORK_ONLY, f"{file}::{name}", CHANGED=1).only["verdict"] == "regressed"


@pytest.mark.parametrize("skip", ["pytest.skip('later')", "raise unittest.SkipTest('later')"])
def test_a_skip_after_measuring_keeps_the_verdict(project, skip):
    project.write(f"import unittest{STEP}    if setting('SKIP', 0): {skip}")
    project.update()
    run = project.check(SKIP=1, SLOW=2, runs=2)
    assert (run.ret, run.only["verdict"], run.only["processes"]) == (1, "regressed", 2)
    run = project.check(SKIP=1)
    assert (run.only["verdict"], run.outcome.parseoutcomes()) == ("unchanged", {"skipped": 1})


def test_a_skip_inside_the_step_is_only_a_skip(project):
    project.write("@pytest.mark.perf(budget_us=1)\ndef test_step(): pytest.skip('no')")
    run = project.check()
    assert (run.ret, run.results) == (0, [])


def test_a_run_that_did_none_of_its_job_fails(project):
    project.write("def test_plain(): pass")
    assert project.check().ret == project.update().ret == 0
    assert project.check("--opprof-strict").ret == project.run("--opprof-strict").ret == 1
    assert project.run(PYTEST_ADDOPTS="--opprof-strict").ret == 0
    project.write("@pytest.mark.perf(device='cuda:99')" + STEP)
    assert project.update().ret == 1
    project.write(STEP)
    assert project.update().ret == project.update().ret == 0


@pytest.mark.parametrize(
    ("operators", "flops", "has_memory"),
    [(10, 10 * MM_FLOPS, True), (25, 25 * MM_FLOPS, False), (60, None, False), (200, None, False)],
)
def test_a_large_step_is_profiled_in_part_or_refused(
    project, monkeypatch, operators, flops, has_memory
):
    monkeypatch.setattr("pytest_opprof.record.profiling.PROFILE_BYTES", 1e6)
    monkeypatch.setattr("pytest_opprof.record.profiling._events_per_operator", lambda _: 5)
    project.write(TEMPLATE.format(old=f"mm({operators}), spend(30_000)", new="pass"))
    run = project.check(WORK_ONLY)
    assert (run.only["flops"], run.only["peak_bytes"] is not None) == (flops, has_memory)
    assert run.only["verdict"] == ("unmeasured" if operators == 200 else "new")
    assert f"a step calls {operators} operators" in run.text
