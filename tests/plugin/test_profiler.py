"""The ways in which torch.profiler crashes a process or talks too much."""

import pytest


def test_a_second_profiler_never_crashes_the_process(project):
    project.write("""
        from torch.profiler import profile, schedule
        x = torch.ones(8)

        @pytest.mark.parametrize("at", [1, 2, 3, 5, 30, None])
        def test_inside(opprof, at, tmp_path):
            for count in opprof.steps():
                spend(100)
                if count == at or at is None:
                    with profile() as own:
                        x + x
                    assert any(event.name == "aten::add" for event in own.events())
                    own.export_chrome_trace(str(tmp_path / "own.json"))

        @pytest.mark.parametrize("warmup", [0, 1])
        def test_around(opprof, warmup):
            with profile(schedule=schedule(wait=0, warmup=warmup, active=1, repeat=1)) as own:
                opprof(torch.add, x, x)
                own.step()

        def test_later(opprof):
            opprof(spend, 100)
    """)
    run = project.check(subprocess=True)
    run.outcome.assert_outcomes(passed=9)
    verdicts = run.verdicts
    # One that starts only in a first step, as Inductor's autotuning does, does no harm.
    assert verdicts.pop("test_inside[1]") == verdicts.pop("test_later") == "new"
    assert set(verdicts.values()) == {"unmeasured"}
    assert "another profiler was running" in run.text


@pytest.mark.real_start
def test_no_log_lines_no_warnings_and_no_compiler(project):
    project.write("""
        @pytest.mark.perf(warmup=0, repeat=2)
        def test_quiet(opprof):
            older = [torch.ones(100) for _ in range(9)]
            opprof(lambda: (spend(100), older and older.pop(), torch.ones(1)))
            assert "torch._inductor" not in sys.modules
    """)
    run = project.check("-s", "-W", "error", subprocess=True)
    assert (run.ret, run.outcome.errlines) == (0, [])
