"""A pass means that the comparison was made. What could not be compared fails, and says why."""

import shutil

import pytest
from project import STEP

WORK_ONLY = "--opprof-work-only"
UNDER_A_DEBUGGER = """
    def test_step(opprof):
        sys.settrace((lambda *_: None) if setting("TRACED", 0) else None)
        try:
            opprof(spend, 1000)
        finally:
            sys.settrace(None)
"""


def test_no_figure_fails_only_where_there_is_something_to_hold_it_to(project):
    def outcome(*args):
        run = project.run(*args, TRACED=1)
        return run.ret, run.only["verdict"]

    project.commit()
    project.write(UNDER_A_DEBUGGER)
    assert outcome("--opprof") == outcome("--opprof-against=HEAD") == (0, "unmeasured")
    assert outcome("--opprof", "-o", "opprof_budget_us=5000") == (1, "not_compared")
    project.update()
    project.commit()
    assert outcome("--opprof") == outcome("--opprof-against=HEAD") == (1, "not_compared")


def test_a_test_that_no_longer_reaches_its_measurement(project):
    project.write("def test_step(opprof): setting('SKIP', 0) or opprof.measure(int, name='a')")
    project.update(WORK_ONLY)
    run = project.check(WORK_ONLY, SKIP=1)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


def test_a_measurement_that_gets_another_name_is_not_simply_new(project):
    project.write("def test_step(opprof): opprof.measure(int, name=os.environ.get('NAME'))")
    project.update(WORK_ONLY)
    run = project.check(WORK_ONLY, NAME="forward")
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


def test_a_step_that_has_put_all_its_work_off_is_no_gain(project):
    project.write("""
        def test_step(opprof):
            for _ in opprof.steps():
                work = (torch.ones(4) for _ in range(3))
                setting("LAZY", 0) or list(work)
    """)
    project.update(WORK_ONLY)
    run = project.check(WORK_ONLY, LAZY=1)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


def test_a_device_that_is_absent_passes(project):
    project.write(STEP)
    project.update()
    run = project.check("-o", "opprof_device=cuda:99", "-o", "opprof_budget_us=5000")
    assert (run.ret, run.only["verdict"]) == (0, "unmeasured")


def test_time_that_cannot_be_compared_fails_unless_it_is_not_wanted(project):
    project.write(STEP)
    project.update()
    project.move_baselines_to_another_cpu()
    shutil.rmtree(project.path / ".pytest_cache")
    project.write(STEP + "# edited")
    run = project.check("--opprof-markdown=out.md", runs=None)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "the baseline is not committed" in run.only["reason"]
    assert "**not_compared**" in (project.path / "out.md").read_text()
    assert project.check(WORK_ONLY, runs=None).ret == 0
    project.write("@pytest.mark.perf(tolerance={'time_us': None})" + STEP)
    assert project.check(runs=None).ret == 0


def test_a_step_that_has_become_too_large_to_profile_is_still_timed(project, monkeypatch):
    monkeypatch.setattr("pytest_opprof.record.profiling.PROFILE_BYTES", 1e5)
    project.write("""
        def test_step(opprof):
            x, count = torch.ones(4), int(setting("COUNT"))
            opprof(lambda: [(x + x, spend(1000)) for _ in range(count)])
    """)
    project.update()
    run = project.check(COUNT=200)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (1, "regressed", "time_us")
    assert "a step calls 200 operators" in run.text
    assert "no longer calls" not in run.text
    run = project.check(WORK_ONLY, COUNT=200)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


def test_a_count_that_is_lost_is_not_a_count_that_held(project):
    project.write("""
        def test_step(opprof):
            options = {"profile_memory": not setting("OFF", 0)}
            opprof.measure(lambda: torch.ones(4), profiler=options)
    """)
    project.update(WORK_ONLY)
    run = project.check(WORK_ONLY, OFF=1)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (
        1,
        "not_compared",
        "allocated_bytes",
    )


def test_graphs_that_torch_has_no_record_of_are_not_compared(project, monkeypatch):
    project.write("""
        torch._dynamo.reset()
        def test_step(opprof): opprof(torch.compile(torch.sin, backend="eager"), torch.ones(4))
    """)
    project.update(WORK_ONLY)
    monkeypatch.setattr("torch._dynamo.utils.get_compilation_metrics", list)
    run = project.check(WORK_ONLY)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


@pytest.mark.parametrize("failing_call", [10, 33])
def test_a_step_that_raises_late_fails_without_timing_too(project, failing_call):
    project.write(f"""
        import itertools
        def test_step(opprof):
            calls = itertools.count(1)
            opprof(lambda: 1 / (next(calls) - {failing_call}))
    """)
    run = project.update(WORK_ONLY)
    assert (run.ret, "ZeroDivisionError" in run.text, project.baselines()) == (1, True, {})


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("small @ small, small.inverse()", "large @ large", "regressed"),
        ("small.inverse()", "large @ large", "not_compared"),
        ("large @ large", "large.inverse()", "not_compared"),
        ("small @ small, small.inverse()", "small @ small", "unchanged"),
    ],
)
def test_an_operator_without_a_formula_hides_no_flops(project, old, new, verdict):
    project.write(f"""
        small, large = torch.eye(4), torch.eye(40)
        @pytest.mark.perf(tolerance={{"syncs": None}})
        def test_step(opprof): opprof(lambda: ({new}) if setting("CHANGED", 0) else ({old}))
    """)
    project.update(WORK_ONLY)
    run = project.check(WORK_ONLY, CHANGED=1)
    assert (run.ret, run.only["verdict"]) == (verdict != "unchanged", verdict)


def test_a_budget_is_judged_here_when_no_other_process_can_run(project):
    project.write("@pytest.mark.perf(budget_us=800)" + STEP + "    assert not IN_REPLICA")
    run = project.check(runs=None)
    assert (run.ret, run.only["verdict"]) == (1, "over_budget")


def test_a_budget_holds_the_mean_where_slow_steps_recur(project):
    project.write("""
        def test_step(opprof):
            for number in opprof.steps(budget_us=2000):
                spend(500 if number % 4 else 40_000)
    """)
    result = project.check().only
    assert (result["verdict"], result["metric"]) == ("over_budget", "mean_us")
    assert result["mean_us"] == pytest.approx(10_375, rel=0.01)


def test_a_budget_holds_a_costly_step_that_comes_at_no_fixed_period(project):
    project.write("""
        def test_step(opprof):
            x = torch.ones(4)
            for number in opprof.steps(budget_syncs=0):
                x + x, number in (20, 51, 83) and x[0].item()
    """)
    assert project.check(WORK_ONLY).only["verdict"] == "over_budget"


@pytest.mark.slow
def test_an_update_of_one_measurement_leaves_its_siblings_reference_alone(project):
    source = """
        def test_step(opprof):
            x = torch.ones({side}, {side})
            opprof.measure(lambda: spend({time_us}), name="a")
            opprof.measure(lambda: (x @ x, spend(1000)), name="b")
    """
    project.write(source.format(side=4, time_us=1000))
    project.update()
    first = project.commit()
    project.write(source.format(side=8, time_us=1070))
    assert [result["stored"] for result in project.update(runs=2).results] == [False, True]
    project.commit()
    project.write(source.format(side=8, time_us=1170))
    result = project.check(runs=2).results[0]
    assert (result["verdict"], result["baseline_commit"]) == ("regressed", first)


@pytest.mark.parametrize(
    ("measured_was_committed", "verdict"), [(1, "regressed"), (0, "not_compared")]
)
def test_code_that_was_edited_before_its_baseline_was_committed(
    project, measured_was_committed, verdict
):
    project.write(STEP if measured_was_committed else "")
    project.commit()
    project.write(STEP)
    project.update()
    project.write(STEP.replace("1000", "9000"))
    project.move_baselines_to_another_cpu()
    project.commit()
    run = project.check("--cache-clear", runs=2)
    assert (run.ret, run.only["verdict"]) == (1, verdict)


def test_an_update_cures_a_baseline_whose_commit_was_edited(project):
    project.write(STEP)
    project.update()
    project.write(STEP + "# a comment")
    project.commit()
    assert project.update(runs=2).only["stored"]


def test_a_rebase_that_changes_other_files_leaves_the_baselines_code_its_own(project):
    project.write(STEP)
    project.update()
    project.write("", "unrelated.py")
    project.move_baselines_to_another_cpu()
    project.commit()
    assert project.check("--cache-clear", runs=None).only["verdict"] == "unchanged"
