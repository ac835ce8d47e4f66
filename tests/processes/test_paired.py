import itertools
import subprocess
import sys
import tempfile

import pytest

TEST = """
    import library

    def test_step(opprof):
        def step():
            with open(os.environ["TURNS_LOG"], "a") as log:
                log.write(f"{library.TIME_US}\\n")
            library.step()
        opprof.measure(step, budget_us=library.BUDGET_US)
"""


def git(project, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *args], cwd=project.path, text=True)


def write_library(project, time_us, budget_us=None, extra="pass", folder="src"):
    project.write(
        f"TIME_US, BUDGET_US = {time_us}, {budget_us}\ndef step(): spend(TIME_US); {extra}",
        f"{folder}/library/__init__.py",
    )


@pytest.fixture
def repository(project, monkeypatch, tmp_path_factory):
    project.log = tmp_path_factory.mktemp("log") / "turns"
    monkeypatch.setenv("TURNS_LOG", str(project.log))
    project.temp = tmp_path_factory.mktemp("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(project.temp))
    project.pytester.makeini("[pytest]\npythonpath = src")
    (project.path / ".gitignore").write_text("reports\nresults.json\n.pytest_cache")
    project.write(TEST)
    write_library(project, 1000, budget_us=1)
    git(project, "init", "-q", "-b", "main")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "first")
    return project


def test_a_ref_is_compared_in_turns_and_the_checkout_is_left_alone(repository):
    write_library(repository, 1)
    git(repository, "stash", "-q")
    write_library(repository, 1100)
    git(repository, "add", "src")
    repository.write("def test_added(opprof): opprof(spend, 100)", "test_new.py")

    def state():
        status = git(repository, "--no-optional-locks", "status", "--porcelain")
        files = (path for path in (repository.path / ".git").rglob("*") if path.is_file())
        return status, {path: path.read_bytes() for path in files}

    before = state()
    run = repository.run("--opprof-against=main", runs=3)
    assert state() == before
    assert list(repository.temp.glob("opprof*")) == []
    assert run.verdicts == {"test_step": "regressed", "test_added": "new"}
    assert run.results[0]["change"] == pytest.approx(0.1, abs=0.005)
    assert "accept:" not in run.text
    turns = repository.log.read_text().split()
    assert sum(one != other for one, other in itertools.pairwise(turns)) > 60


def test_a_folder_with_equal_code_is_unchanged_in_two_pairs(repository, tmp_path):
    write_library(repository, 1000)
    git(repository, "clone", "-q", ".", str(tmp_path / "other"))
    before = set(tmp_path.rglob("*"))
    result = repository.run(f"--opprof-against={tmp_path / 'other'}", runs=None).only
    assert (result["verdict"], result["processes"]) == ("unchanged", 3)
    assert set(tmp_path.rglob("*")) == before


EDITABLE_HOOK = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "library":
            return importlib.util.spec_from_file_location(name, {file!r})

sys.meta_path.append(Finder())
"""


@pytest.mark.parametrize("install", ["path", "hook", "copy", "import"])
def test_an_installed_project_does_not_leak_into_the_other_side(
    repository, monkeypatch, tmp_path, install
):
    """Field case: an editable install, in both of its forms, and two other ways in."""
    repository.pytester.makeini("[pytest]")
    git(repository, "commit", "-qam", "rely on the install")
    write_library(repository, 1000, extra="torch.ones(100_000)")
    site, source = tmp_path / "site-packages", repository.path / "src"
    site.mkdir()
    hook = EDITABLE_HOOK.format(file=str(source / "library/__init__.py"))
    start_up = {"path": f"import sys; sys.path.append({str(source)!r})", "hook": hook, "copy": ""}
    start_up["import"] = f"{hook}\nsys.path.append({str(repository.path)!r})\nimport library"
    (site / "sitecustomize.py").write_text(start_up[install])
    if install == "copy":
        write_library(repository, 1000, extra="torch.ones(100_000)", folder=site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    run = repository.run("--opprof-against=main", "--opprof-work-only", subprocess=True)
    assert run.ret == 1
    if install == "import":
        assert "the code would be compared with itself" in run.only["reason"]
    else:
        assert (run.only["verdict"], run.only["metric"]) == ("regressed", "allocated_bytes")


def test_a_test_that_fails_on_the_other_side_is_unmeasured(repository):
    write_library(repository, 1000, extra="1 / 0")
    git(repository, "commit", "-qam", "break it")
    write_library(repository, 1000)
    run = repository.run("--opprof-against=HEAD")
    assert (run.ret, run.only["verdict"]) == (0, "unmeasured")
    assert "on the other side the test failed (ZeroDivisionError" in run.only["reason"]


WAITS_FOR_A_CORE_AT_FIRST = """
    import fake_time
    from pytest_opprof.record.timing.clock import Clock
    runs = waited_ns = 0

    def test_step(opprof, monkeypatch):
        global runs
        runs += 1
        monkeypatch.setattr(Clock, "delay_ns", lambda self: waited_ns)
        monkeypatch.setattr(Clock, "thread_ns", staticmethod(lambda: fake_time.now_ns - waited_ns))

        def step():
            global waited_ns
            spend(1000)
            waited_ns += 300_000 * (runs == 1 and os.path.exists("uncommitted"))
        opprof(step)
"""


def test_a_question_that_going_round_again_reopens_gets_further_pairs(repository):
    repository.write(WAITS_FOR_A_CORE_AT_FIRST)
    git(repository, "commit", "-qam", "wait")
    (repository.path / "uncommitted").touch()
    run = repository.run("--opprof-against=HEAD", runs=2)
    assert (run.ret, run.only["processes"]) == (0, 3)


def test_another_interpreter(repository, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nSLOW=0.5 exec "{sys.executable}" "$@"')
    python.chmod(0o755)
    write_library(repository, "1000 * setting('SLOW')")
    result = repository.run(f"--opprof-against-python={python}").only
    assert (result["verdict"], result["change"]) == ("regressed", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--opprof-against=nowhere"], "no such folder or git ref"),
        (["--opprof-against=--help"], "no such folder or git ref"),
        (["--opprof-against=main", "--opprof-update"], "a paired run ignores stored baselines"),
        (["--opprof-against-python=./nowhere"], "is not a program"),
    ],
)
def test_a_missing_other_side_is_a_usage_error(repository, args, message):
    run = repository.run(*args)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert message in run.text


def test_a_shallow_clone_is_told_how_to_fetch(repository):
    git(repository, "commit", "-qm", "second", "--allow-empty")
    (repository.path / ".git/shallow").write_text(git(repository, "rev-parse", "HEAD"))
    assert "fetch-depth: 0" in repository.run("--opprof-against=HEAD~1").text
