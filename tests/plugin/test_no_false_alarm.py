"""Counts that differ from the baseline's although the code does no more than before."""

import pytest

WORK_ONLY = "--opprof-work-only"
# As with random data: each run of the test gets the next of these sizes.
RANDOM_SIZE = """
    def test_step(opprof):
        with open(os.environ["RUNS"], "a") as file:
            rows = [100, 150, 110, 170, 130, 190, 120][file.tell()] * int(setting("FACTOR"))
            file.write(".")
        opprof(torch.mm, torch.ones(rows, 4), torch.ones(4, 4))
"""


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (8, "regressed")])
def test_a_count_that_differs_between_processes_fails_only_far_beyond_that(
    project, tmp_path, factor, verdict
):
    project.write(RANDOM_SIZE)
    project.update(WORK_ONLY, RUNS=tmp_path / "runs")
    run = project.check(WORK_ONLY, runs=None, RUNS=tmp_path / "runs", FACTOR=factor)
    assert (run.ret, run.only["verdict"]) == (factor > 1, verdict)
    assert ("Seed its random data" in run.text) == (factor == 1)


FALLS_BACK = """
    def test_step(opprof):
        x = torch.ones(int(setting("ROWS")) * {factor}, 4)
        opprof(lambda: ([x @ x.T for _ in range(int(setting("PRODUCTS")))], spend(1000)))
"""


@pytest.mark.parametrize("mode", ["--opprof", WORK_ONLY])
@pytest.mark.slow
def test_work_is_held_to_what_the_old_code_does_on_this_hardware(project, mode):
    def verdict(**settings):
        return project.run(mode, runs=2, **settings).only["verdict"]

    project.write(FALLS_BACK.format(factor=1))
    project.update(PRODUCTS=5)
    project.move_baselines_to_another_cpu()
    project.commit()
    for edit in ("", "    # a comment"):
        project.write(FALLS_BACK.format(factor=1) + edit)
        assert verdict(PRODUCTS=9) == "unchanged"
        assert verdict(PRODUCTS=5, ROWS=2) == "regressed"  # no hardware changes a shape
    project.write(FALLS_BACK.format(factor=2))
    assert verdict(PRODUCTS=1) == "regressed"


def test_less_work_beside_a_worker_that_was_always_there_is_a_gain(project):
    project.write("""
        import multiprocessing
        def test_step(opprof):
            x, count = torch.ones(4, 4), int(setting("PRODUCTS"))
            with multiprocessing.get_context("fork").Pool(1):
                opprof(lambda: [(x @ x, spend(1000)) for _ in range(count)])
    """)
    project.update(PRODUCTS=3)
    assert project.check().only["verdict"] == "improved"


def test_a_new_version_in_a_build_file_leaves_python_tests_their_old_code(project):
    for name in ("setup.py", "example.cpp"):
        (project.path / name).write_text("# 1.0")
    project.write(FALLS_BACK.format(factor=1))
    project.update()
    project.commit()
    (project.path / "setup.py").write_text("# 1.1")
    assert project.check(runs=2).only["compared_with"] == "source"


@pytest.mark.parametrize(
    ("fixtures", "check"), [("", "pass"), (", caplog", "assert caplog.records[0].exc_info")]
)
@pytest.mark.slow(but_first_case=True)
def test_what_the_log_capture_holds_is_no_leak(project, fixtures, check):
    project.write(f"""
        import logging
        def step():
            large = torch.ones(100_000)
            try:
                raise KeyError("no fast path")
            except KeyError:
                logging.getLogger("library").warning("slow path for %s", large, exc_info=True)
        def test_step(opprof{fixtures}):
            opprof(step)
            {check}
    """)
    run = project.check(WORK_ONLY, subprocess=True)  # or this test's own capture would hold it
    assert (run.ret, run.only["retained_bytes"], run.only["host_retained_bytes"]) == (0, 0, 0)
