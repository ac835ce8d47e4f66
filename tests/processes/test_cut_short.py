"""Runs that are interrupted, killed, short of disk or memory, or kept waiting."""

import errno
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from project import STEP

from pytest_opprof.replicas.free_memory import available_bytes
from pytest_opprof.replicas.lock import DeviceLock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals, and reads /proc")
OUTPUTS = ("results.json", "out.md", "reports/opprof.html")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_result_files_belong_to_the_run_that_was_cut_short(project, ending):
    project.write(f"""{STEP}
def test_next(opprof):
    if number := int(setting("ENDING", 0)):
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(number)
    opprof(spend, 1000)
""")
    project.update("--opprof-markdown=out.md")
    assert json.loads((project.path / OUTPUTS[0]).read_text())["complete"] is True
    run = project.check("--opprof-markdown=out.md", SLOW=2, ENDING=int(ending), subprocess=True)
    results, markdown, report = ((project.path / name).read_text() for name in OUTPUTS)
    assert (run.verdicts, json.loads(results)["complete"]) == ({"test_step": "regressed"}, False)
    assert markdown.startswith("### opprof: incomplete; 1 regressed")
    assert ("This run is incomplete" in report, "test_next" in report) == (True, False)


def test_a_full_disk_leaves_no_empty_or_earlier_file(project, monkeypatch):
    project.write(STEP)
    project.update("--opprof-markdown=out.md")
    real_open = Path.open

    def on_a_full_disk(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        return (
            real_open(Path("/dev/full"), "wb")
            if mode in ("xb", "wb") and not file.close()
            else file
        )

    monkeypatch.setattr(Path, "open", on_a_full_disk)
    run = project.check("--opprof-markdown=out.md")
    assert (run.ret, run.text.count("No space left on device")) == (1, 3)
    assert not [name for name in OUTPUTS if (project.path / name).exists()]
    assert not list(project.path.rglob("*.tmp"))


def test_a_full_temporary_folder_gives_no_traceback(project, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    project.write(STEP)
    project.update()
    project.write(STEP + "# edited")
    monkeypatch.setattr("tempfile.mkdtemp", full)
    monkeypatch.setattr("pytest_opprof.replicas.lock._ticket", full)
    monkeypatch.setattr("pytest_opprof.run.outputs.Spool.put", full)
    run = project.check(SLOW=3, runs=None)
    assert (run.only["verdict"], "No space left" in run.only["reason"]) == ("regressed", True)
    assert "Traceback" not in run.text


def test_an_interrupt_tears_down_a_replicas_session_fixtures(project):
    project.write("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @pytest.fixture(scope="session")
        def server():
            yield
            open(f"down-{IN_REPLICA}", "w").close()

        def test_step(opprof, server):
            if IN_REPLICA:
                os.kill(int(open("parent").read()), signal.SIGINT)
                time.sleep(600)
            open("parent", "w").write(str(os.getpid()))
            opprof(spend, 1000)
    """)
    assert project.update(runs=2, subprocess=True).ret == pytest.ExitCode.INTERRUPTED
    assert sorted(path.name for path in project.path.glob("down-*")) == ["down-False", "down-True"]


def test_no_process_is_started_that_would_not_fit(project, monkeypatch):
    monkeypatch.setattr("pytest_opprof.replicas.pool.available_bytes", lambda: 50e6)
    project.write(STEP)
    run = project.update(runs=None)
    assert (run.only["stored"], run.only["processes"]) == (True, 1)
    assert "of memory, and only 50 MB is left" in run.text


@pytest.mark.parametrize(
    ("group", "files", "left_bytes"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, 8192),
        (
            "0::/a/b",
            {"a/memory.max": 900, "a/memory.current": 800, "a/memory.stat": "inactive_file 50"},
            150,
        ),
        (
            "4:memory:/outside",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 5",
            },
            205,
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, group, files, left_bytes):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {
        "proc/meminfo": "MemAvailable:  8 kB",
        "proc/self/cgroup": group,
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_bytes(tmp_path) == left_bytes


def test_waiters_are_served_in_order_and_told_who_holds_the_device(tmp_path, monkeypatch):
    monkeypatch.setenv("OPPROF_LOCK_DIR", str(tmp_path))
    (tmp_path / "cpu.queue").mkdir()
    (tmp_path / "cpu.queue/000000000001-dead.ticket").write_text("a process that died")
    first, served, told, threads = DeviceLock(str), [], {}, []
    first.hold(["cpu"], "test_first")

    def wait(name, waiting):
        lock = DeviceLock(lambda text: (told.setdefault(name, text), waiting.set()))
        lock.hold(["cpu"], name)
        served.append(name)
        lock.release()

    for name in "abc":
        threads.append(threading.Thread(target=wait, args=(name, waiting := threading.Event())))
        threads[-1].start()
        assert waiting.wait(60)
    first.release()
    first.hold(["cpu"], "test_again")
    assert served == list("abc")
    first.release()
    assert f"held by test_first in {os.getcwd()} (process {os.getpid()}), and 2 more" in told["c"]


def test_counting_on_the_cpu_takes_no_lock(project):
    project.write(STEP)
    project.update("--opprof-work-only")
    assert not list(Path(os.environ["OPPROF_LOCK_DIR"]).iterdir())
