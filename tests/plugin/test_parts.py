"""Regions, items, streams and cold starts."""

import pytest

PHASES = """
@pytest.mark.perf(items=50)
def test_step(opprof):
    limits = {"budget_us": setting("BUDGET", 1e9), "tolerance": setting("TOLERANCE", 0) or None}
    for _ in opprof.steps():
        with opprof.region("forward"):
            spend(3850)
        with opprof.region("backward", **limits), opprof.region("backward"):
            spend(BACKWARD_US)
            with opprof.paused():
                spend(9000)
BACKWARD_US = 1150
"""
STREAM = """
def tokens():
    spend(FIRST_US)
    while True:
        yield "token"
        spend(NEXT_US)

def test_step(opprof):
    m = opprof.stream(tokens, items=101, budget_item_us=setting("BUDGET", 1e9))
    assert m.result == ["token"] * 101
    assert m.item_us == pytest.approx(NEXT_US, rel=0.01)
FIRST_US, NEXT_US = 500, 100
"""


def test_a_region_is_reported_and_gated_only_on_request(project):
    project.write(PHASES)
    project.update()
    project.write(PHASES.replace("1150", "1495"))
    passed = project.check(runs=None).only
    assert (passed["verdict"], passed["change"]) == ("unchanged", pytest.approx(0.069, abs=0.005))
    changes = {region["name"]: region["change"] for region in passed["regions"]}
    assert changes == pytest.approx({"forward": 0, "backward": 0.3}, abs=0.01)
    for flags in ([], ["--opprof-stored-only"]):
        run = project.check("--opprof-markdown=out.md", *flags, runs=None, TOLERANCE=0.1)
        assert (run.ret, run.only["metric"]) == (1, "region:backward")
        assert "regressed: region backward 1.5" in run.text.replace("1.49", "1.5")
        assert "region forward: 3.85 ms, was 3.85 ms" in run.text
    assert "| `region backward` |" in (project.path / "out.md").read_text()
    assert "Parts of the step" in (project.path / "reports/opprof.html").read_text()


def test_a_regions_budget(project):
    project.write(PHASES)
    assert project.check(BUDGET=1200).ret == 0
    assert "over_budget: region backward 1.15 ms, budget 1 ms" in project.check(BUDGET=1000).text


def test_an_update_records_a_region_that_is_new(project):
    project.write("def test_step(opprof): opprof(spend, 5000)")
    project.update()
    project.write(PHASES)
    assert "region backward is new" in project.check(TOLERANCE=0.1).text
    assert project.update().only["stored"]
    assert not project.update().only["stored"]


def test_items_give_a_rate_in_every_output(project):
    project.write(PHASES)
    run = project.check("--opprof-markdown=out.md", "--junitxml=out.xml")
    assert run.only["items_per_s"] == pytest.approx(10_000, rel=0.01)
    assert "items/s" in run.text
    for file, text in [("out.md", "items/s"), ("out.xml", "opprof_items_per_s")]:
        assert text in (project.path / file).read_text()
    assert "Items per second" in (project.path / "reports/opprof.html").read_text()


def test_steps_takes_items_as_a_count_or_as_what_to_loop_over(project):
    project.write("""
    def test_step(opprof):
        for time_us in opprof.steps(items=[100], name="listed"): spend(time_us)
        for time_us in opprof.steps([100], items=4, name="counted"): spend(time_us)
    """)
    counted, listed = project.check().results
    assert (listed["items"], counted["items_per_s"]) == (None, pytest.approx(40_000, rel=0.01))


@pytest.mark.parametrize(
    ("times", "metric"), [("1000, 100", "first_item_us"), ("100, 113", "item_us")]
)
@pytest.mark.slow(but_first_case=True)
def test_a_streams_first_and_further_items_are_gated_apart(project, times, metric):
    project.write(STREAM)
    first = project.update().only
    assert (first["first_item_us"], first["item_us"]) == pytest.approx((500, 100), rel=0.01)
    assert first["items_per_s"] == pytest.approx(101 / 10_500e-6, rel=0.01)
    project.write(STREAM.replace("500, 100", times))
    result = project.check(runs=None).only
    assert (result["verdict"], result["metric"]) == ("regressed", metric)
    assert abs(result["change"]) < 0.1


def test_a_streams_budget_and_its_misuse(project):
    project.write(STREAM)
    assert "over_budget: each further item 100 us, budget 90 us" in project.check(BUDGET=90).text
    project.write("""
    def test_used_up(opprof):
        once = iter([1, 2])
        opprof.stream(lambda: once)
    def test_lazy(opprof):
        opprof(map, str, [1])
    def test_no_stream(opprof):
        opprof.measure(lambda: spend(100), budget_first_item_us=5)
    """)
    run = project.check()
    assert run.outcome.parseoutcomes() == {"failed": 3}
    for cure in ("has not been used up", "`opprof.stream(step)`", "gave no such time"):
        assert cure in run.text


COLD = """
import functools
@functools.cache
def prepare():
    spend(1000)

@pytest.mark.perf(tolerance={"first_call_us": 0.25})
def test_step(opprof):
    opprof(lambda: (prepare(), spend(1000)))
"""


def test_a_first_call_is_gated_in_fresh_processes(project):
    project.write(COLD)
    project.update()
    assert project.check(runs=None).only["verdict"] == "unchanged"
    project.write(COLD.replace("    spend(1000)\n", "    import wave; spend(3000)\n"))
    result = project.check(runs=None).only
    assert (result["verdict"], result["metric"]) == ("regressed", "first_call_us")
    assert (result["first_call_us"], result["baseline_first_call_us"]) == pytest.approx(
        (4000, 2000), rel=0.02
    )
    assert result["causes"][0].startswith("the first call now imports wave")
    assert project.check("--opprof-stored-only").only["verdict"] == "not_compared"


@pytest.mark.parametrize("rest_us", [100, 20_000])
@pytest.mark.parametrize("body", ["if n % 4 == 0: region(4800)", "region(200 if n % 4 else 4200)"])
def test_a_region_that_is_slow_now_and_then_has_its_mean(project, body, rest_us):
    project.write(f"""
    def test_step(opprof):
        def region(time_us):
            with opprof.region("load", budget_us=900): spend(time_us)
        for n in opprof.steps():
            spend({rest_us})
            {body}
    """)
    result = project.check().only
    assert result["verdict"] == "over_budget"
    assert result["regions"][0]["time_us"] == pytest.approx(1200, rel=0.2)


@pytest.mark.parametrize(
    ("source", "edit", "said"),
    [
        (PHASES, ('"backward"', '"bwd"'), "region backward is gone"),
        (PHASES, ("items=50", "items=10"), "now has 10 items, and had 50"),
        (
            "def test_step(opprof):\n  stream = lambda: iter(spend(100) for _ in range(10))\n"
            "  opprof.stream(stream, tolerance={'time_us': None, 'item_us': 0.3})",
            ("iter(spend(100) for _ in range(10))", "[spend(300) for _ in range(10)]"),
            "Is it still lazy?",
        ),
    ],
    ids=["renamed", "fewer items", "eager"],
)
def test_a_change_that_would_switch_a_gate_off_fails(project, source, edit, said):
    project.write(source)
    project.update(TOLERANCE=0.1)
    project.write(source.replace(*edit))
    run = project.check(TOLERANCE=0.1)
    assert (run.ret, run.only["verdict"], said in run.text) == (1, "not_compared", True)
