import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return True


TROUBLE = """
    import subprocess

    def test_step(opprof):
        if IN_REPLICA:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            with open("pids.tmp", "w") as file:
                file.write(f"{{os.getpid()}} {{child.pid}}")
            os.rename("pids.tmp", "pids")
            {trouble}
        opprof(spend, 1000 * setting("SLOW"))
"""


def replica_pids(project):
    return [int(pid) for pid in (project.path / "pids").read_text().split()]


@linux_only
@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("os.kill(os.getpid(), 9)", "a replica crashed with signal 9, perhaps out of memory"),
        ("raise MemoryError('no room')", "in a replica the test failed (MemoryError: no room)"),
        ("return", "did not reach this measurement"),
        ("time.sleep(600)", "a replica hung for 3 s"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_a_replica_in_trouble_leaves_no_verdict_and_no_orphan(project, trouble, reason):
    project.write(TROUBLE.format(trouble=trouble))
    project.update()
    timeout = ["--opprof-replica-timeout=3"] if "sleep" in trouble else []
    run = project.check(*timeout, runs=2, SLOW=2)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert reason in run.only["reason"]
    assert eventually(lambda: not any(map(is_running, replica_pids(project))))


def test_without_replicas_an_update_stores_what_it_has_and_only_the_far_past_fails(project):
    project.write(
        """
        assert not IN_REPLICA

        def test_step(opprof):
            opprof.measure(lambda: spend(1000 * setting("SLOW")), name="time")
            opprof.measure(lambda: spend(1000 * setting("SLOW")), name="budget", budget_us=4500)
        """
    )
    run = project.update("--opprof-strict", runs=None)
    assert (run.ret, [result["stored"] for result in run.results]) == (1, [True, True])
    assert "only 1 process: in a replica the test could not be collected" in run.text
    run = project.check(runs=None, SLOW=18)
    assert run.verdicts == {"time": "regressed", "budget": "over_budget"}
    assert all("unconfirmed: in a replica" in result["reason"] for result in run.results)


@linux_only
def test_a_finished_tests_fixture_is_freed(project):
    project.write("""
        import weakref
        earlier = weakref.WeakSet()

        class Model:
            def __init__(self):
                self.weights, self.itself = torch.ones(10_000_000), self

        @pytest.fixture
        def model():
            return Model()

        @pytest.mark.parametrize("number", range(4))
        def test_step(opprof, model, number):
            assert len(earlier) <= 1
            earlier.add(model)
            opprof(lambda: (model, spend(1000)))
    """)
    run = project.update(runs=2, subprocess=True)  # here, freed memory would hide the growth
    assert (run.ret, [result["processes"] for result in run.results]) == (0, [2] * 4)


@linux_only
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_killed_parent_leaves_no_orphan_lock_or_file(project, tmp_path, signal_number):
    project.write(TROUBLE.format(trouble="sum(range(10**15))"))  # never lets go of the GIL
    parent = subprocess.Popen(
        [sys.executable, "-m", "pytest", "-p", "opprof", "--opprof-update", "--opprof-runs=2"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        eventually((project.path / "pids").exists)
        assert list(tmp_path.glob("opprof-*"))
        parent.send_signal(signal_number)
        parent.wait(60)
    finally:
        parent.kill()
    assert eventually(lambda: not any(map(is_running, replica_pids(project))))
    assert eventually(lambda: not list(tmp_path.glob("opprof-*")))
    assert project.baselines() == {}
    assert project.update().only["stored"]


def test_a_noisy_first_process_is_not_proof(project):
    project.write("def test_step(opprof): opprof(spend, 1000 * (IN_REPLICA or setting('SLOW')))")
    project.update()
    run = project.check("-o", "opprof_budget_us=1500", runs=3, SLOW=3)
    assert (run.ret, run.only["verdict"], run.only["processes"]) == (0, "unchanged", 2)


def test_replicas_last_keep_wide_fixtures_and_write_no_reports(project, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = """
        @pytest.fixture(scope="module")
        def wide():
            note = lambda word: open("log", "a").write(f"{word} ") if IN_REPLICA else None
            note("up")
            yield note
            note("down")

        @pytest.mark.parametrize("number", [1, 2])
        def test_step(opprof, wide, number, tmp_path, monkeypatch):
            wide(number)
            assert "LEAKED" not in os.environ and not list(tmp_path.iterdir())
            monkeypatch.setenv("LEAKED", "1")
            (tmp_path / "mine").touch()
            assert opprof.measure(lambda: (spend(1000), torch.ones(4))).peak_bytes == 16
            assert not (IN_REPLICA and os.path.exists("junit.xml"))
    """
    project.write(source, "test_a.py")
    project.write(source, "test_b.py")
    run = project.update("--junitxml=junit.xml", "-x", runs=2)
    assert [result["stored"] for result in run.results] == [True] * 4
    assert (project.path / "log").read_text().split() == ["up", "1", "2", "down"] * 2
    assert 'tests="4"' in (project.path / "junit.xml").read_text()


def test_a_replica_applies_the_tests_warning_filters_and_takes_numpy_arguments(project):
    project.pytester.makeini("[pytest]\nfilterwarnings = error::UserWarning:test_it")
    project.write("""
        import warnings, numpy

        @pytest.mark.filterwarnings("ignore:expected")
        def test_step(opprof):
            warnings.warn("expected")
            opprof.measure(lambda: spend(1000), name=numpy.str_("a"), threads=numpy.int64(1))
    """)
    result = project.update(runs=2).only
    assert (result["stored"], result["processes"], result["name"]) == (True, 2, "a")
    assert project.update("--opprof-work-only").only["stored"]


@pytest.mark.parametrize("choice", ["", "gc.set_threshold(1234)", "gc.disable()"])
def test_a_replica_collects_garbage_as_the_project_chose(project, choice):
    project.write(f"""
        import gc
        {choice}

        def test_step(opprof):
            with open("collector", "a") as file:
                print(gc.isenabled(), gc.get_threshold(), file=file)
            opprof(spend, 1000)
    """)
    project.update(runs=2, subprocess=True)
    parent, replica = (project.path / "collector").read_text().splitlines()
    assert parent == replica
