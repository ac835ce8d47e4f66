"""Things that would bend a measurement: tracers, fake clocks, a slow start, other hardware."""

import json

import pytest
from project import STEP, edit_environment


def test_coverage_is_paused_while_timing_and_lines_are_still_covered(project):
    """Field case."""
    project.write("""
        def step():
            spend(5000 if sys.gettrace() else 1000)

        def test_call(opprof):
            opprof(step)
            after_call = True

        def test_loop(opprof):
            for _ in opprof.steps():
                step()
            after_loop = True

        def test_break(opprof):
            for count in opprof.steps():
                step()
                if count == 30: break
            after_break = True
    """)
    args = ("-p", "pytest_cov", "--cov=test_it", "--cov-report=json", "-W", "error")
    run = project.update(*args, runs=2, subprocess=True)
    assert [r["time_us"] for r in run.results] == pytest.approx([1000] * 3, rel=0.01)
    covered = json.loads((project.path / "coverage.json").read_text())["files"]["test_it.py"]
    assert covered["missing_lines"] == []
    assert max(covered["executed_lines"]) < 30


@pytest.mark.parametrize(
    ("start", "stop", "name"),
    [
        ("sys.settrace(lambda *a: None)", "sys.settrace(None)", "a debugger or tracer"),
        ("sys.setprofile(lambda *a: None)", "sys.setprofile(None)", "a Python profiler"),
        ("tracemalloc.start()", "tracemalloc.stop()", "tracemalloc"),
    ],
)
def test_a_debugger_gives_unmeasured(project, start, stop, name):
    """Field case."""
    project.write(f"""
        import tracemalloc

        def test_step(opprof):
            {start}
            try:
                assert opprof(lambda: 7) == 7
            finally:
                {stop}
    """)
    run = project.update()
    assert (run.ret, run.only["verdict"], project.baselines()) == (1, "unmeasured", {})
    assert name in run.only["reason"]


def test_a_frozen_clock_does_not_reach_ours(project):
    (project.path / "conftest.py").unlink()
    project.write("""
        import freezegun

        @freezegun.freeze_time("2020-01-01")
        def test_step(opprof):
            opprof(time.sleep, 0.002)
    """)
    assert project.check(subprocess=True).only["time_us"] >= 1000


@pytest.mark.parametrize("slow_calls", [30, 60])
def test_a_slow_start_is_waited_out(project, slow_calls):
    """Field case."""
    project.write(f"""
        def test_step(opprof):
            for count in opprof.steps():
                spend(9000 if count < {slow_calls} else 1000)
    """)
    assert project.check().only["time_us"] == pytest.approx(1000, rel=0.01)


def test_endless_drift_is_reported(project):
    project.write("""
        def test_step(opprof):
            for count in opprof.steps():
                spend(1000 * 1.02**count)
    """)
    assert "step time drifted by +" in project.check().text


@pytest.mark.parametrize("args", [[], ["--opprof-machine=shared"]])
def test_other_hardware_gives_no_timing_verdict_but_budgets_hold(project, args):
    """Field case."""
    project.write("@pytest.mark.perf(budget_us=2500)" + STEP)
    project.update("--opprof-machine=shared")
    edit_environment(project.baseline_file(), cpu_model="Faster")
    run = project.check(*args, SLOW=2)
    assert (run.ret, run.only["compared_with"], run.only["change"]) == (0, "work", None)
    assert "this machine has no stored samples" in run.text
    assert project.check(*args, SLOW=3).only["verdict"] == "over_budget"


@pytest.mark.parametrize("target", ["verdicts.attach_baseline", "reading.count_work"])
def test_a_bug_of_our_own_fails_the_test_and_leaves_a_result(project, monkeypatch, target):
    monkeypatch.setattr(f"pytest_opprof.run.{target}", lambda *args, **kwargs: 1 / 0)
    project.write("def test_step(opprof): opprof(spend, 1000)")
    run = project.update()
    assert (run.ret, run.only["verdict"], project.baselines()) == (1, "unmeasured", {})
    assert "pytest-opprof itself raised ZeroDivisionError" in run.only["reason"]
