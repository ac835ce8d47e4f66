import gc
import sys

import pytest
import torch


def test_figures_of_a_call(project):
    project.write("""
        def test_figures(opprof):
            x = torch.ones(64, 64)

            def step():
                spend(500)
                return (x @ x).sum().item()

            m = opprof.measure(step)
            assert opprof.enabled and m.result == 64**3
            assert (m.flops, m.syncs, m.kernel_count, m.graph_breaks) == (2 * 64**3, 1, 3, 0)
            assert (m.allocated_bytes, m.peak_bytes, m.retained_bytes) == (16388, 16388, 0)
            assert m.ops["aten::mm"] == 1 and m.uncounted == [] and m.recompiles == 0
            assert m.time_us == m.wall_us == pytest.approx(500, rel=0.01)
            assert m.flops_per_s == pytest.approx(2 * 64**3 / 500e-6, rel=0.01)
    """)
    run = project.check()
    assert run.ret == 0
    assert run.only["flops"] == 2 * 64**3


def test_setup_counts_in_neither_time_nor_work(project):
    """Field case: an in-place operator, and gradients that accumulate."""
    project.write("""
        def test_setup(opprof):
            x = torch.ones(256, 256)
            weight = torch.ones(256, 256, requires_grad=True)

            def reset():
                spend(9000)
                x.copy_(torch.ones(256, 256) @ torch.eye(256))
                weight.grad = None

            def step():
                spend(100)
                assert x.add_(1)[0, 0] == 2
                (weight * 2).sum().backward()

            m = opprof.measure(step, setup=reset)
            assert m.time_us == pytest.approx(100, rel=0.01)
            assert (m.flops, m.retained_bytes) == (0, 0)
    """)
    run = project.check()
    assert (run.ret, run.only["notes"]) == (0, [])


def test_steps_that_differ_get_a_note(project):
    project.write("""
        def test_growing(opprof):
            for count in opprof.steps():
                spend(100)
                torch.ones(1000 * count + 1)
    """)
    assert "steps differ: allocated" in project.check().only["notes"][0]


def test_loop_restarts_and_leaves_out_fetching_and_pauses(project):
    project.write("""
        class Loader:
            def __iter__(self):
                for size in (8, 8):
                    spend(7000)
                    yield torch.ones(size, size) @ torch.ones(size, size)

        def test_loop(opprof):
            count = 0
            for batch in opprof.steps(Loader()):
                count += 1
                with opprof.region('say "hi" </script> 中'):
                    spend(200)
                    batch @ batch
                with opprof.paused(), opprof.paused():
                    spend(5000)
                    (torch.ones(99, 99) @ torch.ones(99, 99)).sum().item()
            assert count > 10
    """)
    result = project.check().only
    assert result["time_us"] == pytest.approx(200, rel=0.01)
    assert (result["flops"], result["syncs"], result["allocated_bytes"]) == (2 * 8**3, 0, 256)


@pytest.mark.parametrize(
    ("loop", "verdict"),
    [
        ("for i in opprof.steps(iter(range(3))): spend(100)", "unmeasured"),
        ("for i in opprof.steps([]): spend(100)", "unmeasured"),
        ("for i in opprof.steps(iter(range(14))): spend(100)", "new"),
        ("for i in opprof.steps():\n        spend(100)\n        if i == 4: break", "unmeasured"),
        ("for i in opprof.steps():\n        spend(100)\n        if i == 30: break", "new"),
        ("loop = opprof.steps(); [next(loop) for _ in range(5)]", "unmeasured"),
    ],
)
def test_a_loop_that_ends_early(project, loop, verdict):
    project.write(f"def test_loop(opprof):\n    {loop}")
    run = project.check()
    assert (run.ret, run.only["verdict"]) == (0, verdict)
    if verdict == "unmeasured":
        assert "too few steps" in run.only["reason"]
        assert run.only["time_us"] is None
    assert not torch.autograd._profiler_enabled()


def test_schedule_and_max_steps(project):
    project.write("""
        @pytest.mark.perf(skip_first=1, wait=1, warmup=0, active=2, repeat=2, max_steps=15)
        def test_schedule(opprof):
            calls, cycles = [], []
            step = lambda: calls.append(spend(10))
            opprof.measure(step, profiler={"on_trace_ready": cycles.append})
            assert len(calls) == 15 and len(cycles) == 2
    """)
    run = project.check("-W", "error", "--opprof-export=traces")
    assert (run.ret, run.only["verdict"]) == (0, "new")
    (trace,) = (project.path / "traces").rglob("*.pt.trace.json")
    assert [n for n in range(9) if f'"ProfilerStep#{n}"' in trace.read_text()] == [2, 3, 5, 6]


def test_marker_only_tests_repeat_the_body_with_fixtures_set_up_once(project):
    project.write("""
        import unittest
        log = []

        @pytest.fixture
        def thing():
            log.append("fixture")

        @pytest.mark.perf
        def test_function(thing):
            log.append("function")
            spend(300)

        @pytest.mark.perf
        class TestCase(unittest.TestCase):
            def setUp(self):
                log.append("setUp")

            def test_method(self):
                log.append("method")
                spend(300)

            @pytest.mark.perf(enabled=False)
            def test_opted_out(self):
                log.append("out")

            def test_broken(self):
                self.fail("broken")

        def test_log():
            assert [log.count(word) for word in ("fixture", "setUp", "out")] == [1, 3, 1]
            assert log.count("function") > 10 < log.count("method")
    """)
    run = project.update()
    run.outcome.assert_outcomes(passed=4, failed=1)
    assert [r["time_us"] for r in run.results] == [None, *[pytest.approx(300, rel=0.01)] * 2]
    assert len(project.baselines()) == 2


def test_measuring_nothing_is_unmeasured_and_fails_with_a_budget(project):
    project.write("""
        def test_idle(opprof): pass

        @pytest.mark.perf(budget_us=5)
        def test_budget(opprof): pass

        def test_opted_out(opprof):
            opprof.measure(int, enabled=False)
    """)
    run = project.check()
    run.outcome.assert_outcomes(passed=2, failed=1)
    assert run.verdicts == {"test_idle": "unmeasured", "test_budget": "not_compared"}


def test_verdicts_are_raised_after_the_body(project):
    project.write("""
        def test_two(opprof):
            opprof.measure(lambda: spend(200), name="over", budget_us=100)
            opprof.measure(lambda: spend(200), name="under", budget_us=300)
            print("reached the end")
    """)
    run = project.check()
    assert run.verdicts == {"over": "over_budget", "under": "new"}
    assert "reached the end" in run.text
    assert "over_budget: over: 200 us, budget 100 us, unconfirmed" in run.text
    assert "traceback" not in run.text
    assert "pytest_opprof/" not in run.text


@pytest.mark.parametrize("flag", ["--opprof", "-q"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("opprof(int); opprof(int)", "there is already an unnamed measurement"),
        ("opprof(lambda: opprof.measure(int, name='x'))", "cannot start inside another"),
        ("list(zip(opprof.steps(), opprof.steps(name='b')))", "cannot start inside another"),
        ("opprof(torch.ones(1))", "takes a function, not a Tensor"),
        ("opprof(asleep)", "returned a coroutine"),
        ("opprof(lambda: (i for i in [1]))", "returned a generator"),
        ("opprof.measure(int, budget=3)", "did you mean 'budget_us'"),
    ],
)
def test_misuse_fails_with_a_reason(project, flag, body, message):
    project.write(f"async def asleep(): pass\ndef test_misuse(opprof): {body}")
    run = project.run(flag, "-W", "error")
    run.outcome.assert_outcomes(failed=1)
    assert message in run.text


@pytest.mark.parametrize("failing_step", [0, 4, 20])
def test_a_step_that_raises_leaves_the_process_as_it_was(project, failing_step):
    project.write(f"""
        def test_raises(opprof):
            calls = []
            def step():
                spend(100)
                assert torch.get_num_threads() == 1
                if len(calls) == {failing_step}:
                    raise ValueError("the user's own")
                calls.append(1)
            opprof.measure(step, profiler={{"with_stack": True}})
    """)
    threads, start = torch.get_num_threads(), torch.autograd.profiler._enable_profiler
    torch.set_num_threads(2)
    run = project.update()
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)
    assert (gc.isenabled(), sys.getprofile()) == (True, None)
    assert not torch.autograd._profiler_enabled()
    assert torch.autograd.profiler._enable_profiler is start
    assert "ValueError: the user's own" in run.text
    assert "pytest_opprof/" not in run.text
    assert (run.ret, run.only["verdict"], project.baselines()) == (1, "unmeasured", {})


def test_an_absent_device_is_unmeasured(project):
    project.write("""
        @pytest.mark.perf(device="cuda:99")
        def test_absent(opprof):
            assert opprof(lambda: 5) == 5
    """)
    run = project.check()
    assert (run.ret, run.only["verdict"]) == (0, "unmeasured")
    assert "'cuda:99' is not available" in run.only["reason"]


def test_measuring_in_teardown_is_refused(project):
    project.write("""
        def test_late(opprof, request):
            request.addfinalizer(lambda: opprof(spend, 100))
    """)
    assert "nothing can measure in teardown" in project.check().text


def test_work_that_was_not_seen_is_said(project):
    (project.path / "conftest.py").unlink()
    project.write("""
        from concurrent.futures import ThreadPoolExecutor

        def burn():
            until = time.thread_time() + 0.05
            while time.thread_time() < until: pass

        def test_thread(opprof):
            with ThreadPoolExecutor() as pool:
                opprof(lambda: pool.submit(burn).result())

        def test_items(opprof):
            for _ in opprof.steps(range(9), budget_flops=1): pass
    """)
    run = project.check("--opprof-work-only")
    assert "work was counted on 3 of 9 items" in run.text
    assert "their work is not counted" in run.text
