import pytest

SOURCE = """
    def test_speedup(opprof):
        calls = []
        fast = lambda: calls.append("fast") or spend(1000) or "result"
        slow = lambda: calls.append("slow") or spend(1500) or "result"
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


@pytest.mark.parametrize(
    ("faster", "slower", "check", "said"),
    [
        ("None", "x", "", "result is None on this side only"),
        ("x * 1.02", "x", "", "8 of the 9 values in result differ"),
        ("x[:2]", "x", "", "has the shape [2], and not [9]"),
        ("{'a': [x]}", "{'a': [x, x]}", "", "result['a'][1] is missing on one side"),
        ("x.long()", "x.long() + 1", "", "values in result differ"),
        ("x", "x", "check=lambda a, b: False", "check= rejects"),
        ("x", "-x", "check=torch.isclose", "check= rejects"),
        ("x.where(x < 3, -1e9) * (x > 2)", "x.where(x < 3, -1e9)", "", "2 of the 9"),
        ("torch.max(x, 0, out=top)", "torch.max(-x, 0, out=top)", "", "in result[0] differ"),
        ("x + 1e-5", "x.double()", "", None),
        ("(x * 1.01).bfloat16()", "x", "", None),
        ("None", "x", "check=None", None),
        ("x", "x", "check=torch.testing.assert_close", None),
        ("work.add_(x)", "x + 0", "setup=work.zero_", None),
    ],
)
def test_the_two_results_must_agree(project, faster, slower, check, said):
    project.write(f"""
    def test_it(opprof):
        x, work = torch.arange(1.0, 10), torch.zeros(9)
        top = x.max(0)
        opprof.speedup(lambda: spend(500) or {faster}, over=lambda: spend(900) or {slower}, {check})
    """)
    run = project.check()
    assert (run.ret, (said or "passed") in run.text) == (bool(said), True)


def test_results_that_cannot_be_compared_pass_with_a_note(project):
    project.write("""
    def test_it(opprof):
        x = torch.ones(3)
        opprof.speedup(lambda: spend(500) or x, over=lambda: spend(900) or list(x), at_least=1.2)
    """)
    run = project.check()
    assert (run.ret, "were not compared (Tensor and list)" in run.text) == (0, True)
