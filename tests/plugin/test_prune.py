import shutil

import pytest
from project import STEP
from trace_samples import kineto, save

GONE = STEP.replace("test_step", "test_gone")


@pytest.fixture
def stale(project):
    project.write(STEP + GONE)
    project.write(STEP, "old/test_file.py")
    project.write(STEP, "test_skipped.py")
    project.update("--opprof-work-only")
    project.write(STEP)
    shutil.rmtree(project.path / "old")
    project.write("pytest.importorskip('absent_module')" + STEP, "test_skipped.py")
    return project


@pytest.mark.parametrize("args", [[], ["-n2"]])
def test_prune_deletes_only_what_is_gone(stale, args):
    run = stale.run("--opprof-prune", *args)
    assert list(stale.baselines()) == [
        "work-only/test_it.py/test_step.json",
        "work-only/test_skipped.py/test_step.json",
    ]
    assert "pruned 2 baselines" in run.text
    assert not (stale.path / "baselines/work-only/old").exists()


@pytest.mark.parametrize("args", [["-k", "step"], ["test_it.py::test_step"], ["--lf"], []])
def test_prune_needs_a_complete_collection(stale, args):
    if not args:
        stale.write("import absent_module", "test_broken.py")
    before = stale.baselines()
    assert "nothing was pruned, because" in stale.run("--opprof-prune", *args).text
    assert stale.baselines() == before


def test_collecting_alone_only_says_what_would_go(stale):
    before = stale.baselines()
    run = stale.run("--opprof-prune", "--collect-only")
    assert "would prune baselines/work-only/test_it.py/test_gone.json" in run.text
    assert "would prune 2 baselines" in run.text
    assert stale.baselines() == before


def test_prune_keeps_to_the_paths_given(stale):
    stale.run("--opprof-prune", "test_it.py")
    assert "work-only/old/test_file.py/test_step.json" in stale.baselines()
    assert len(stale.baselines()) == 3


def test_prune_keeps_another_machines_parameters(project):
    source = "@pytest.mark.parametrize('on', {})\ndef test_it(opprof, on): opprof(spend, 100)"
    project.write(source.format(["cpu", "cuda"]))
    project.update("--opprof-machine=gpu")
    project.write(source.format(["cpu"]))
    project.run("--opprof-prune")
    assert len(project.baselines()) == 2
    project.run("--opprof-prune", "--opprof-machine=gpu")
    assert len(project.baselines()) == 1


def test_prune_keeps_a_test_that_may_exist_only_beside_its_device(project):
    save(project.path / "trace.json", kineto())
    project.write(STEP + "def test_gpu(opprof): opprof.load('trace.json')")
    project.update("--opprof-work-only")
    project.write(STEP)
    assert "its device is unused" in project.run("--opprof-prune", "--opprof-work-only").text
    assert len(project.baselines()) == 2
    project.write(STEP + "def test_renamed(opprof): opprof.load('trace.json')")
    project.run("--opprof-prune", "--opprof-work-only")
    assert len(project.baselines()) == 1


def test_a_refused_prune_keeps_measurements_too(project):
    source = "def test_step(opprof):\n for n in {!r}: opprof.measure(lambda: spend(99), name=n)"
    project.write(source.format("ab"))
    project.update("--opprof-work-only")
    before = project.baselines()
    project.write(source.format("a"))
    project.update("--opprof-work-only", "--opprof-prune", "-k", "step")
    assert project.baselines() == before
