import pytest

SOURCE = """
    def test_speedup(opprof):
        calls = []
        fast = lambda: calls.append("fast") or spend(1000) or "result"
        slow = lambda: calls.append("slow") or spend(1500)
        m = opprof.speedup(fast, over=slow, at_least=setting("AT_LEAST"))
        assert m.result == "result"
        if opprof.enabled:
            assert m.speedup == pytest.approx(1.5, rel=0.01)
            assert sum(one != other for one, other in zip(calls, calls[1:])) > 30
        else:
            assert calls == ["fast", "slow"]
"""


def test_a_speedup_that_holds(project):
    project.write(SOURCE)
    assert project.run().ret == 0
    run = project.check(runs=None, AT_LEAST=1.2)
    assert (run.ret, run.only["processes"]) == (0, 1)
    assert run.only["speedup"] == pytest.approx(1.5, rel=0.01)
    assert "speedup 1.50x" in run.text


def test_a_speedup_that_falls_short_is_confirmed_like_any_budget(project):
    project.write(SOURCE)
    result = project.check(runs=2, AT_LEAST=2).only
    assert (result["verdict"], result["metric"]) == ("over_budget", "speedup")
    assert "at least 2x required, confirmed in 1 process" in result["reason"]


def test_at_least_must_be_positive(project):
    project.write(SOURCE)
    assert "at_least must be a number above 0" in project.run(AT_LEAST=0).text
