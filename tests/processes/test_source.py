"""Checks that run the baseline's own code. Finding that code is tested without processes."""

import json
import shutil
import sys

import pytest
from project import STEP

MODEL = """
def validate():
    spend({validate_us})

def forward():
    spend(900)
    validate()
    {extra}
"""
TEST = "import model\ndef test_step(opprof): opprof(model.forward)"


def write_model(project, validate_us=100, extra="pass"):
    # Moves the clock in the function itself, so that cProfile finds the time there.
    source = MODEL.replace("spend({validate_us})", "fake_time.now_ns += {validate_us} * 1000")
    project.write(
        "import fake_time" + source.format(validate_us=validate_us, extra=extra), "model.py"
    )


@pytest.fixture
def recorded(project):
    project.write(TEST)
    write_model(project)
    project.update()
    return project


def test_a_fresh_clone_of_a_squashed_branch_from_another_cpu(project, tmp_path, monkeypatch):
    project.commit("start")
    project.git("switch", "-qc", "perf")
    project.write(TEST)
    write_model(project)
    project.update()
    project.move_baselines_to_another_cpu()
    project.commit("record")
    project.git("switch", "-q", "main")
    project.git("merge", "-q", "--squash", "perf")
    squashed = project.commit("squashed")
    project.git("branch", "-qD", "perf")
    write_model(project, 350)
    project.commit("slower")
    for name, depth in (("full", []), ("shallow", ["--depth=1"])):
        project.git("clone", "-q", *depth, project.path.as_uri(), tmp_path / name)

    monkeypatch.chdir(tmp_path / "full")
    run = project.check(runs=None, subprocess=True, PYTHONPATH="")
    result = run.only
    assert (run.ret, result["compared_with"], result["baseline_commit"]) == (1, "source", squashed)
    assert result["change"] == pytest.approx(0.25, abs=0.01)
    assert result["culprits"][0]["source"] == "model.py:6"
    assert f"time compared with commit {squashed[:10]}" in run.text

    monkeypatch.chdir(tmp_path / "shallow")
    project.git("remote", "remove", "origin", cwd=tmp_path / "shallow")
    run = project.check("--opprof-markdown=out.md", runs=None, subprocess=True, PYTHONPATH="")
    assert (run.ret, run.only["verdict"], run.only["compared_with"]) == (1, "not_compared", "work")
    assert "fetch-depth: 0" in run.only["reason"]
    for output in ("out.md", "reports/opprof.html"):
        assert "fetch-depth: 0" in (tmp_path / "shallow" / output).read_text()


@pytest.mark.slow
def test_without_git_a_snapshot_serves_and_an_update_accepts(recorded):
    assert recorded.check(runs=None).only["compared_with"] == "samples"
    write_model(recorded, 300)
    result = recorded.check(runs=2).only
    assert (result["verdict"], result["compared_with"]) == ("regressed", "source")
    assert result["baseline_commit"] is None
    assert recorded.update(runs=2).only["stored"]
    assert recorded.check(runs=None).only["verdict"] == "unchanged"


def test_an_update_keeps_a_baseline_that_its_own_code_upholds(recorded):
    before = recorded.baselines()
    write_model(recorded, 130)
    result = recorded.update(runs=None, SLOW=1).only
    assert (result["compared_with"], result["processes"]) == ("source", 2)
    assert recorded.baselines() == before


def test_stored_only_runs_no_old_code(recorded):
    write_model(recorded, 110)
    run = recorded.run("--opprof-stored-only", runs=None)
    assert (run.only["compared_with"], run.only["processes"]) == ("samples", 1)
    assert "WARNING" not in run.text


@pytest.mark.slow
def test_a_slowdown_of_both_sides_is_outside_the_repository(project):
    project.write(STEP)
    project.update()
    project.write(STEP + "# a comment")
    result = project.check(runs=None, SLOW=2.2).only
    assert (result["verdict"], result["compared_with"]) == ("inconclusive", "source")
    assert "outside the repository" in result["reason"]
    assert project.update(runs=None, SLOW=2.2).only["stored"]


def test_an_edit_between_the_update_and_its_commit_is_still_compared(recorded):
    write_model(recorded, 600)
    recorded.commit()
    result = recorded.check(runs=2).only
    assert (result["verdict"], result["compared_with"]) == ("regressed", "source")


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ("torch.ones(8)", "does not do the work that the baseline holds (kernels 0 -> 1)"),
        ("1 / 0", "in the old code the test failed (ZeroDivisionError"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_a_commit_that_is_not_the_baselines_code_gives_way_to_samples(recorded, extra, warning):
    write_model(recorded, extra=extra)
    recorded.commit()
    write_model(recorded, 110)
    run = recorded.check("--cache-clear", runs=None)
    assert (run.only["verdict"], run.only["compared_with"]) == ("unchanged", "samples")
    assert warning in run.text


@pytest.mark.parametrize("explain", [True, False])
@pytest.mark.slow(but_first_case=True)
def test_an_upgraded_package_is_named_and_an_update_refreshes_it(
    project, tmp_path, monkeypatch, explain
):
    def install(version):
        for old in tmp_path.glob("*.dist-info"):
            shutil.rmtree(old)
        (info := tmp_path / f"helper_lib-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: helper-lib\nVersion: {version}\n")
        (info / "RECORD").write_text("helper.py,,\n")
        (tmp_path / "helper.py").write_text("def call(function, time_us): function(time_us)")

    def stored():
        (record,) = json.loads(project.baseline_file().read_text())["measurements"]
        return record["environment"]["packages"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    project.pytester.makeini(f"[pytest]\nopprof_explain = {explain}")
    source = "import helper, json\ndef test_step(opprof): opprof(helper.call, spend, 1000)"
    project.write(source)
    install("1.0")
    project.update()
    assert stored() == {"helper-lib": "1.0"}
    install("2.0")
    project.write(source + "  # a comment")
    run = project.check(runs=None)
    assert (run.only["compared_with"], "helper-lib 1.0 -> 2.0" in run.text) == ("source", True)
    project.update()
    assert stored() == {"helper-lib": "2.0"}


@pytest.mark.slow
def test_each_baseline_has_its_own_commit_under_xdist_and_few_are_alive(project, tmp_path):
    source = """
        import atexit
        def note(change): open(os.environ["ALIVE"], "a").write(f"{change} ")
        @pytest.fixture(scope="session", autouse=True)
        def model():
            if IN_REPLICA: note(1), atexit.register(note, -1)
        @pytest.mark.parametrize("number", range(3))
        def test_step(opprof, number): opprof(spend, 1000)
    """
    commits = []
    for number in range(3):
        project.write(source + f"    # version {number}")
        project.update(f"test_it.py::test_step[{number}]")
        commits.append(project.commit())
    project.write(source)
    run = project.check("-n1", runs=None, ALIVE=tmp_path / "alive")
    assert [result["baseline_commit"] for result in run.results] == commits
    changes = [int(change) for change in (tmp_path / "alive").read_text().split()]
    assert max(sum(changes[:count]) for count in range(len(changes))) == 3
