"""`opprof bisect` on real repositories, with real pytest runs on the fake clock."""

import json
import re
import tempfile

import pytest

from pytest_opprof.cli import main
from pytest_opprof.history.bisect.answers import Answers
from pytest_opprof.replicas.child import Child

TEST = """
    import library

    def test_step(opprof):
        opprof(library.step)
"""
# As `pip install -e` leaves for some builds: a finder that knows only the work tree.
FINDER = """
import importlib.machinery, sys

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "library":
            return importlib.machinery.PathFinder.find_spec(name, [{src!r}])

sys.meta_path.append(Finder)
"""


def commit_library(project, subject, time_us=1000, extra="pass"):
    source = f"def step():\n    spend({time_us})\n    {extra}\n"
    project.write(source, "src/library/__init__.py")
    return project.commit(subject)


@pytest.fixture
def repository(project, monkeypatch, tmp_path_factory):
    project.outside = tmp_path_factory.mktemp("outside")
    (project.outside / "finder.py").write_text(FINDER.format(src=str(project.path / "src")))
    monkeypatch.setenv("PYTHONPATH", str(project.outside))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p opprof -p finder")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.outside))
    monkeypatch.setattr(tempfile, "tempdir", str(project.outside))
    return project


def bisect(project, good, *args):
    output = project.outside / "findings.json"
    status = main(["bisect", good, f"--json={output}", *args])
    return status, json.loads(output.read_text()) if output.exists() else None


def files(project):
    return {path: path.read_bytes() for path in project.path.rglob("*") if path.is_file()}


def test_it_resumes_steps_over_a_broken_commit_and_touches_nothing(repository, monkeypatch, capsys):
    repository.write(TEST)
    good = commit_library(repository, "Begin")
    broken = commit_library(repository, "Break it", extra="(")
    commit_library(repository, "Mend it")
    culprit = commit_library(repository, "Slow it \x1b[2J", 1200)
    repository.write("raise SystemExit('the work tree must not run')", "src/library/__init__.py")
    before = files(repository)

    answer, asked = Answers.answer, []

    def interrupted_once(self, question, limit_s):
        asked.append(question)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(self, question, limit_s)

    monkeypatch.setattr(Answers, "answer", interrupted_once)
    arguments = ("--", f"{repository.path}/test_it.py", "--opprof-runs=2")
    assert bisect(repository, good, *arguments) == (130, None)
    status, found = bisect(repository, good, *arguments)
    assert asked.count(asked[0]) == 1

    (only,) = found["culprits"]
    assert (status, only["commit"], only["test"]) == (1, culprit, "test_it.py::test_step")
    assert (only["metric"], only["change"]) == ("time_us", pytest.approx(0.2, abs=0.01))
    assert [one["commit"] for one in found["skipped"]] == [broken]
    assert "SyntaxError" in found["skipped"][0]["reason"]
    out, progress = capsys.readouterr()
    assert f"culprit: {culprit[:10]} Slow it \\x1b[2J" in out
    assert re.search(r"step at src/library/__init__.py:\d+ was edited", out)
    assert "resuming after 1 run" in progress
    assert files(repository) == before
    assert [path.name for path in repository.outside.glob("opprof*/**/*")] == []


@pytest.mark.slow
def test_todays_test_finds_more_work_from_before_it_existed(repository):
    product = "torch.ones(8, 8) @ torch.ones(8, {})"
    good = commit_library(repository, "Begin", extra=product.format(8))
    culprit = commit_library(repository, "Widen it", extra=product.format(16))
    repository.write(TEST)
    repository.commit("Add a test")
    status, found = bisect(repository, good, "--", "--opprof-work-only", "test_it.py")
    (only,) = found["culprits"]
    assert (status, only["commit"], only["metric"], only["change"]) == (1, culprit, "flops", 1)
    assert (only["op"], only["source"]) == ("aten::matmul", "src/library/__init__.py:7")


def test_code_that_comes_from_the_work_tree_is_refused(repository, capsys):
    path = repository.path / "src/library/__init__.py"
    loader = f"SourceFileLoader('library', {str(path)!r}).load_module()"
    good = commit_library(repository, "Begin")
    commit_library(repository, "Slow it", 1200)
    repository.write(f"from importlib.machinery import *\n{loader}\nif True:{TEST}")
    assert bisect(repository, good, "--copy=test_it.py", "--", "--opprof-work-only") == (2, None)
    assert "imported library (src/library/__init__.py) from the work" in capsys.readouterr().err


def test_a_failure_far_from_its_baseline_prints_the_command(repository):
    repository.write("def test_step(opprof): opprof(torch.mm, *[torch.ones(8, 8)] * 2)")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_ADDOPTS")
        repository.update("--opprof-work-only")
        good = repository.commit()
        repository.write("def test_step(opprof): opprof(torch.mm, *[torch.ones(9, 9)] * 2)")
        repository.commit()
        assert "opprof bisect" not in repository.check("--opprof-work-only").text
        head = repository.commit()
        text = repository.check("--opprof-work-only").text
    assert f"opprof bisect {good[:10]} -- --opprof-work-only test_it.py::test_step" in text
    results = json.loads((repository.path / "results.json").read_text())
    assert (results["commit"], results["branch"]) == (head, "main")
    assert results["commit_date"] <= results["date"]
    assert head[:10] in (repository.path / "reports/opprof.html").read_text()


def test_bad_input_is_refused_before_any_run(repository, monkeypatch, capsys):
    monkeypatch.setattr(Child, "start", lambda *_: pytest.fail("a process was started"))

    def refusal(*args):
        assert main(["bisect", *args]) == 2
        return capsys.readouterr().err

    assert "inside the project's git repository" in refusal("HEAD")
    repository.commit("first")
    repository.git("checkout", "-qb", "side")
    repository.commit("on the side")
    repository.git("checkout", "-q", "main")
    repository.commit("second")
    assert "nope: no such commit" in refusal("nope")
    assert "the same commit" in refusal("main")
    assert "Give the older, good commit first" in refusal("HEAD", "HEAD~")
    assert "git merge-base side HEAD" in refusal("side")
    assert "drop --opprof-update" in refusal("HEAD~", "--", "--opprof-update")
    assert "--copy=nope must be" in refusal("HEAD~", "--copy=nope")
    assert "Is a directory" in refusal("HEAD~", "--json=.")
