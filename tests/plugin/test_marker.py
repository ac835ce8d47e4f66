import pytest
from project import STEP


def test_markers_merge_nearest_first_over_configuration(project):
    project.pytester.makeini("[pytest]\nopprof_budget_syncs = 4\nopprof_budget_us = 1")
    project.write("""
        pytestmark = pytest.mark.perf(budget_us=2, budget_flops=20)

        @pytest.mark.perf(budget_us=3, budget_kernels=30)
        class TestIt:
            @pytest.mark.perf(budget_us=400, budget_flops=None)
            def test_merge(self, opprof):
                opprof.measure(lambda: spend(100), budget_kernels=5)
    """)
    budgets = {"budget_us": 400, "budget_kernels": 5, "budget_syncs": 4}
    assert project.check().only["budgets"] == budgets


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("budget_ms=1", "unknown argument 'budget_ms'; did you mean 'budget_us'?"),
        ("800", "keyword arguments only"),
        ("budget_us='800'", "budget_us must be a number above 0, not '800'"),
        ("budget_us=float('nan')", "budget_us must be a number above 0, not nan"),
        ("budget_syncs=True", "budget_syncs must be a number, 0 or more"),
        ("repeat=0", "repeat must be a whole number, 1 or more"),
        ("active=1.5", "active must be a whole number"),
        ("tolerance=-1", "tolerance must be a fraction"),
        ("tolerance={'flop': 1}", "did you mean 'flops'?"),
        ("device='cud'", "did you mean 'cuda'?"),
        ("max_steps=2", "the profiler's schedule alone takes 4 steps"),
    ],
)
def test_an_invalid_marker_names_the_test(project, arguments, message):
    project.write(f"@pytest.mark.perf({arguments})\ndef test_bad(): pass\ndef test_good(): pass")
    for flag in ("--opprof", "-q"):
        run = project.run(flag)
        run.outcome.assert_outcomes(errors=1, passed=1)
        run.outcome.stdout.fnmatch_lines(["test_it.py::test_bad: *"])
        assert message in run.text


def test_an_unknown_profiler_option(project):
    project.write("@pytest.mark.perf(profiler={'with_stak': True})\ndef test_bad(): pass")
    assert "did you mean 'with_stack'?" in project.check().text


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tox.ini", "[pytest]\nopprof_enabled=true\nopprof_budget_us=500\nopprof_report=o/r.html"),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\nopprof_enabled=true\nopprof_budget_us=500\n"
            'opprof_report="o/r.html"',
        ),
        (
            "pyproject.toml",
            '[tool.pytest]\nopprof_enabled=true\nopprof_budget_us=500\nopprof_report="o/r.html"',
        ),
    ],
)
def test_configuration_files(project, file, text):
    if "[tool.pytest]" in text and pytest.version_tuple < (9,):
        pytest.skip("native TOML came with pytest 9")
    (project.path / "tox.ini").unlink()
    (project.path / file).write_text(text + "\nopprof_runs=1\nopprof_tolerance=0.2")
    project.write(STEP)
    result = project.run(runs=None).only
    assert (result["verdict"], result["processes"]) == ("over_budget", 1)
    assert (project.path / "o/r.html").is_file()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--opprof-runs=0"], "--opprof-runs (opprof_runs) must be above 0"),
        (["-o", "opprof_runs=many"], "opprof_runs in"),
        (["-o", "opprof_strict=perhaps"], "opprof_strict in"),
        (["-o", "opprof_active=0"], "active must be a whole number, 1 or more"),
        (["--opprof-machine=../up"], "must be a folder's name"),
        (["--opprof-report="], "--opprof-report needs a value"),
        (["--opprof-report=."], "it is a folder"),
        (["--opprof-update", "--opprof-baselines=test_it.py/b"], "test_it.py is a file"),
    ],
)
def test_invalid_settings(project, args, message):
    project.write(STEP)
    run = project.check(*args, runs=None)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert message in run.text


def test_only_keeps_perf_tests(project):
    project.write(STEP + "@pytest.mark.perf\ndef test_marked(): pass\ndef test_plain(): pass")
    project.run("--opprof-only").outcome.assert_outcomes(passed=2, deselected=1)


def test_a_path_after_a_flag_stays_a_path(project):
    """Field case: `pytest --opprof-update tests/`."""
    project.write(STEP, "tests/test_in.py")
    project.write(STEP, "other/test_out.py")
    run = project.run("--opprof-update", "tests/")
    assert run.only["test"] == "tests/test_in.py::test_step"
