import xml.etree.ElementTree as ElementTree

import pytest
from project import STEP


def test_a_slowdown_fails_once_further_processes_confirm_it(project):
    project.write(STEP)
    assert project.update(runs=3).only["processes"] == 3
    same = project.check(runs=3)
    assert (same.ret, same.only["verdict"], same.only["processes"]) == (0, "unchanged", 1)

    run = project.check(runs=3, SLOW=1.5)
    run.outcome.assert_outcomes(failed=1)
    run.outcome.stdout.fnmatch_lines(
        [
            "regressed: 1.5 ms, was 1* *s: +50% (+*% to +*%), confirmed in 2 processes",
            "  measured on cpu, 1 thread",
            "  time compared with stored samples",
            "  report: reports/opprof.html#test_step*",
            "  if this is intended, accept: pytest --opprof-update test_it.py::test_step",
        ]
    )
    assert run.only["change"] == pytest.approx(0.5, abs=0.01)
    assert "test_step" in (project.path / "reports/opprof.html").read_text()


def test_a_speed_up_is_improved_with_the_update_command(project):
    """Field case: the code gets three times faster."""
    project.write(STEP)
    project.update()
    run = project.check("--opprof-strict", SLOW=1 / 3)
    assert (run.ret, run.only["verdict"]) == (0, "improved")
    assert "pytest --opprof-update test_it.py::test_step" in run.text


def test_tolerance(project):
    project.write("""
        def test_step(opprof):
            step = lambda: spend(1000 * setting("SLOW"))
            opprof.measure(step, name="default")
            opprof.measure(step, name="loose", tolerance=3)
            opprof.measure(step, name="reported", tolerance={"time_us": None})
    """)
    project.update()
    verdicts = {"default": "regressed", "loose": "unchanged", "reported": "unchanged"}
    assert project.check(SLOW=2).verdicts == verdicts


def test_over_budget_without_a_baseline_is_one_junit_failure(project):
    """Field case."""
    project.write("@pytest.mark.perf(budget_us=800)" + STEP)
    run = project.check("--junitxml=junit.xml")
    case = ElementTree.parse(project.path / "junit.xml").find(".//testcase")
    assert run.ret == 1
    assert [child.tag for child in case] == ["properties", "failure"]
    assert "over_budget: 1 ms, budget 800 us" in case.find("failure").get("message")
    properties = {one.get("name"): one.get("value") for one in case.iter("property")}
    assert properties["opprof_verdict"] == "over_budget"
    assert float(properties["opprof_time_us"]) == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize(
    ("budget", "figure"),
    [
        ("budget_flops", 2 * 16**3),
        ("budget_peak_bytes", 1028),
        ("budget_kernels", 3),
        ("budget_syncs", 1),
        ("budget_wall_us", 101),
    ],
)
def test_each_budget_holds_up_to_its_limit(project, budget, figure):
    project.write(f"""
        def test_step(opprof):
            x = torch.ones(16, 16)
            step = lambda: (spend(100), (x @ x).sum().item())
            opprof.measure(step, name="at", {budget}={figure})
            opprof.measure(step, name="below", {budget}={figure} * 0.95)
    """)
    assert project.check().verdicts == {"at": "new", "below": "over_budget"}


WORK = """
    x, kept = torch.ones(256, 256), []

    def test_step(opprof):
        def step():
            spend(1000 * setting("SLOW"))
            y = x @ x
            if setting("CHANGED", 0):
                {change}
        opprof(step)
"""


@pytest.mark.parametrize(
    ("change", "metric", "op"),
    [
        ("y[:8] @ y", "flops", "aten::matmul"),
        ("y.t().contiguous()", "allocated_bytes", "aten::contiguous"),
        ("kept.append(y)", "retained_bytes", None),
        ("y[0, 0].item()", "syncs", "aten::item"),
    ],
)
def test_work_that_grows_fails_at_equal_time(project, change, metric, op):
    project.write(WORK.format(change=change))
    project.update()
    run = project.check(CHANGED=1)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (1, "regressed", metric)
    assert op is None or op in [culprit["op"] for culprit in run.only["culprits"]]


def test_a_confirmed_gain_excuses_more_flops_unless_they_have_a_tolerance(project):
    source = WORK.format(change="y[:8] @ y")
    project.write(source)
    project.update()
    unconfirmed = project.check(CHANGED=1, SLOW=0.5)
    assert unconfirmed.only["verdict"] == "regressed"
    run = project.check(CHANGED=1, SLOW=0.5, runs=None)
    assert (run.ret, run.only["verdict"]) == (0, "improved")
    assert "FLOPs 33.6 MFLOP -> 34.6 MFLOP" in run.text
    project.write(source.replace("opprof(step)", "opprof.measure(step, tolerance={'flops': 0.02})"))
    assert project.check(CHANGED=1, SLOW=0.5, runs=None).only["metric"] == "flops"


@pytest.mark.parametrize(
    ("change", "metric"), [("y.clone()", "peak_bytes"), ("kept.append(y)", "retained_bytes")]
)
@pytest.mark.slow(but_first_case=True)
def test_no_gain_excuses_a_higher_peak_or_a_leak(project, change, metric):
    project.write(WORK.format(change=change))
    project.update()
    run = project.check(CHANGED=1, SLOW=0.5, runs=None)
    assert (run.ret, run.only["verdict"], run.only["metric"]) == (1, "regressed", metric)


def test_graph_breaks_count_whichever_test_compiled_first(project):
    project.write("""
        torch._dynamo.reset()

        @torch.compile(backend="eager")
        def function(x):
            x = x.sin()
            if BREAKS:
                torch._dynamo.graph_break()
                if x.sum() > 0:
                    x = x + 1
            return x.cos()

        BREAKS = bool(setting("CHANGED", 0))

        @pytest.mark.parametrize("turn", [1, 2])
        def test_step(opprof, turn):
            opprof(function, torch.ones(4))
    """)
    project.update("--opprof-work-only")
    run = project.check("--opprof-work-only", CHANGED=1)
    assert [(r["verdict"], r["graph_breaks"]) for r in run.results] == [("regressed", 2)] * 2
    (called,) = [cause for cause in run.results[0]["causes"] if "graph_break" in cause]
    assert called.endswith(" at test_it.py:12")
    assert "graph break: a branch on a tensor's value at test_it.py:" in run.text


def test_a_late_recompile_fails_though_the_median_hides_it(project):
    project.write("""
        def test_step(opprof):
            torch._dynamo.reset()
            function = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)
            for count in opprof.steps():
                spend(1000)
                function(torch.ones(5 if count == 25 and setting("CHANGED", 0) else 4))
    """)
    project.update()
    result = project.check(CHANGED=1).only
    assert (result["verdict"], result["metric"], result["recompiles"]) == (
        "regressed",
        "recompiles",
        1,
    )


def test_a_broken_flop_formula_fails_the_test(project):
    project.write("""
        import pytest_opprof

        @torch.library.custom_op("verdicts::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        pytest_opprof.register_flops("verdicts::twice", lambda shape: 1 / 0)

        def test_step(opprof):
            opprof(lambda: (spend(1000), twice(torch.ones(3))))
    """)
    run = project.check()
    assert (run.ret, run.only["verdict"]) == (1, "unmeasured")
    assert "verdicts::twice" in run.only["reason"]


def test_recompiles_that_another_test_had_done_are_no_regression(project):
    project.write("""
        torch._dynamo.reset()
        function = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)

        @pytest.mark.parametrize("turn", ["first", "second"])
        def test_step(opprof, turn):
            for size in opprof.steps([4, 4, 4, 5]):
                function(torch.ones(size))
    """)
    project.update("--opprof-work-only")
    assert project.check("--opprof-work-only", "-k", "second").only["verdict"] == "unchanged"


def test_a_function_past_the_recompile_limit_is_unmeasured(project):
    project.write("""
        torch._dynamo.reset()
        function = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)

        @pytest.mark.parametrize("size", range(2, 6))
        def test_step(opprof, size):
            with torch._dynamo.config.patch(cache_size_limit=2):
                opprof(function, torch.ones(size))
    """)
    run = project.check("--opprof-work-only")
    assert sorted(run.verdicts.values()) == ["new", "new", "unmeasured", "unmeasured"]
    assert "torch.compiler.reset()" in run.text


def test_each_fact_of_a_failure_has_a_line_that_fits(project):
    project.write("""
    @pytest.mark.perf(tolerance={"time_us": None})
    def test_step(opprof):
        x = torch.ones(int(256 * setting("SIZE")), 256)
        layers = torch.nn.ModuleDict({"a_module_with_a_long_name": torch.nn.Linear(256, 256)})
        opprof(lambda: (layers.a_module_with_a_long_name(x).relu(), spend(1000)))
    """)
    project.update()
    lines = project.check(SIZE=10).printed.partition("___\n")[2].partition("\n===")[0].splitlines()
    assert lines[0] == "regressed: FLOPs 33.6 MFLOP -> 336 MFLOP (+900%)"
    assert [line for line in lines if len(line) > 100 or "; " in line] == []
    assert "  the step's time is only reported, since its tolerance is None" in lines
