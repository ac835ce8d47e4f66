"""PyPTO's output folder, which gains a trace with every run, and its real simulator."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from project import SUPPORT
from trace_samples import save, swimlane

EXAMPLE = Path(__file__).parents[2] / "examples/pypto/test_softmax.py"

WRITES = """
    import pathlib
    from trace_samples import save, swimlane

    def record(task_us, pid=os.getpid(), name="merged_swimlane.json"):
        number = len(list(pathlib.Path().glob("output/*")))
        folder = pathlib.Path(f"output/output_20260101_120000_{number:06}_{pid}_7F000001")
        folder.mkdir(parents=True)
        save(folder / name, swimlane([(1, 0, task_us, "add")]))

    def test_step(opprof):
        record(100 * setting("SLOW"))
        if setting("NEIGHBOUR", 0):
            record(7, pid=os.getppid())
        if setting("RANKS", 0):
            record(7, name="merged_swimlane_rank0.json")
            record(7, name="merged_swimlane_rank1.json")
        opprof.load("output")
"""


def test_a_folder_gives_the_trace_that_the_test_has_just_written(project):
    shutil.copy(SUPPORT / "trace_samples.py", project.path)
    project.write(WRITES)
    assert project.update().only["time_us"] == 100
    assert project.check(NEIGHBOUR=1).only["verdict"] == "unchanged"
    slower = project.check(SLOW=2)
    assert (slower.ret, slower.only["time_us"]) == (1, 200)
    assert "end to end 200.00 us, utilisation 25.00%" in slower.text
    assert "one trace for each rank" in project.check(RANKS=1).text


def test_the_traces_of_earlier_runs_are_not_chosen_from(project):
    project.write("def test_step(opprof): opprof.load('output')")
    (project.path / "output").mkdir()
    for number in (1, 2):
        path = project.path / f"output/merged_swimlane_{number}.json"
        os.utime(save(path, swimlane([(1, 0, 50, "add")])), (number, number))
    assert "the folder holds 2 traces" in project.update().text


@pytest.mark.skipif(
    not (importlib.util.find_spec("pypto") and shutil.which("g++")), reason="needs pypto and g++"
)
def test_the_example_passes_twice_and_fails_with_small_tiles(project):
    # All runs share one output folder, as they do in a project that leaves PyPTO's default alone.
    source = EXAMPLE.read_text().replace("monkeypatch.chdir(tmp_path)", "")
    (test := project.path / "test_softmax.py").write_text(source)
    assert project.update(subprocess=True).ret == 0
    again = project.check(subprocess=True)
    assert (again.ret, again.only["verdict"]) == (0, "unchanged")
    test.write_text(source.replace("TILE_ROWS = 16", "TILE_ROWS = 1"))
    small = project.check(subprocess=True)
    assert (small.ret, small.only["verdict"]) == (1, "regressed")
    assert small.only["culprits"][0]["op"] == "div+exp+rowmax+rowsum+sub"
    notes = " ".join(small.only["notes"])
    assert "end to end 53.51 us, utilisation 7.43%" in notes
    assert ("larger tiles" in notes, "more tiles" in notes) == (True, False)
