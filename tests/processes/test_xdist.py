import itertools

import pytest


@pytest.mark.slow
def test_workers_give_the_same_verdicts_and_never_measure_at_once(project):
    """Field case: 4 measured and 20 plain tests, one three times slower."""
    project.write("""
        @pytest.mark.parametrize("number", range(24))
        def test_mixed(request, number):
            if number % 6:
                return
            def step():
                spend(1000 * (setting("SLOW") if number == 6 else 1))
                time.sleep(0.002)
                with open("steps.log", "a") as log:
                    log.write(f"{number}\\n")
            request.getfixturevalue("opprof")(step)
    """)
    project.update()
    serial = project.check(SLOW=3)
    (project.path / "steps.log").unlink()
    run = project.check("-n2", runs=2, SLOW=3)
    run.outcome.assert_outcomes(passed=23, failed=1)
    assert run.verdicts["test_mixed[6]"] == serial.verdicts["test_mixed[6]"] == "regressed"
    turns = [key for key, _ in itertools.groupby((project.path / "steps.log").read_text().split())]
    assert sorted(turns) == ["0", "12", "18", "6"]
    (report,) = (project.path / "reports").iterdir()
    assert all(name in report.read_text() for name in run.verdicts)


def test_a_parallel_update_writes_the_files_that_a_serial_check_reads(project):
    project.write("""
        @pytest.mark.parametrize("size", range(40))
        def test_many(opprof, size):
            opprof.measure(lambda: spend(1000), max_steps=8, explain=False)
    """)
    project.update("-n4")
    assert len(project.baselines()) == 40
    assert all(result["baseline_us"] for result in project.check().results)


def test_a_worker_with_its_own_disk_gets_baselines_from_the_controller(project):
    source = "def test_step(opprof): opprof(spend, 1000 * setting('SLOW'))"
    project.write(source)
    project.update()
    # In the worker, any look at a baseline folder or a report fails.
    project.write(f"""
        def forbid(event, args):
            if event in ("open", "os.listdir", "os.scandir"):
                assert not str(args[0]).endswith(("baselines", "test_step.json", "opprof.html"))
        sys.addaudithook(forbid)
        {source}
    """)
    assert project.check("-n1", SLOW=2).only["verdict"] == "regressed"
    assert project.update("-n1", SLOW=2).only["stored"]
