"""Counts that differ from the baseline's although the code does no more than before."""

import pytest

WORK_ONLY = "--opprof-work-only"
# As with random data: each run of the test gets the next of these sizes.
RANDOM_SIZE = """
    def test_step(opprof):
        with open(os.environ["RUNS"], "a") as file:
            rows = [100, 106, 103, 108, 104, 107, 105][file.tell()] * int(setting("FACTOR"))
            file.write(".")
        opprof(torch.mm, torch.ones(rows, 4), torch.ones(4, 4))
"""


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "regressed")])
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
        x = torch.ones(int(setting("SIDE")) * {factor}, 4)
        opprof(lambda: (x @ x.T, spend(1000)))
"""


@pytest.mark.parametrize("mode", ["--opprof", WORK_ONLY])
def test_work_is_held_to_what_the_old_code_does_on_this_hardware(project, mode):
    def verdict(side):
        return project.run(mode, runs=2, SIDE=side).only["verdict"]

    project.write(FALLS_BACK.format(factor=1))
    project.update(SIDE=8)
    project.move_baselines_to_another_cpu()
    project.commit()
    assert verdict(side=16) == "unchanged"
    project.write(FALLS_BACK.format(factor=1) + "    # a comment")
    assert verdict(side=16) == "unchanged"
    project.write(FALLS_BACK.format(factor=2))
    assert verdict(side=2) == "regressed"


@pytest.mark.parametrize(
    ("fixtures", "check"), [("", "pass"), (", caplog", "assert caplog.records[0].exc_info")]
)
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
