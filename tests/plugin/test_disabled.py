"""Without --opprof, a perf test is an ordinary test."""

import pytest


def test_each_step_runs_once_and_nothing_is_written(project):
    project.write("""
        calls = []

        @pytest.mark.perf(budget_us=1)
        def test_all(opprof):
            assert not opprof.enabled
            assert opprof(lambda a, name: calls.append(name) or a, 7, name="call") == 7
            setup = lambda: calls.append("setup")
            opprof.measure(lambda: calls.append("step"), name="m", setup=setup)
            for item in opprof.steps(["first", "second"], name="loop"):
                with opprof.region("r"), opprof.paused():
                    calls.append(item)
            assert calls == ["call", "setup", "step", "first"]

        @pytest.mark.perf
        def test_body():
            calls.append("body")

        def test_after():
            assert calls.count("body") == 1
    """)
    before = set(project.path.rglob("*"))
    project.run("-p", "no:cacheprovider").outcome.assert_outcomes(passed=3)
    assert set(project.path.rglob("*")) == before


def test_reading_a_figure_skips(project):
    project.write("""
        def test_read(opprof):
            measured = opprof.measure(lambda: 3)
            assert measured.result == 3
            measured.flops
    """)
    run = project.run("-rs")
    run.outcome.assert_outcomes(skipped=1)
    assert "flops was not measured: run with --opprof" in run.text


@pytest.mark.real_start
def test_nothing_heavy_is_imported(project):
    (project.path / "conftest.py").unlink()
    project.pytester.makepyfile("""
        import sys, pytest, pytest_opprof

        @pytest.mark.perf(budget_us=5)
        def test_light(opprof):
            opprof(int)
            pytest_opprof.register_flops("lib::op", lambda shape: 1)
            assert not {"torch", "scipy", "jinja2", "numpy"} & set(sys.modules)
    """)
    project.run(subprocess=True).outcome.assert_outcomes(passed=1)


def test_strict_alone_says_that_nothing_was_measured(project):
    project.write("def test_step(opprof): opprof(spend, 1)")
    assert "--opprof-strict needs --opprof" in project.run("--opprof-strict").text
