"""`opprof changes` and `opprof history`, on real repositories and results."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from project import Project

from pytest_opprof.baselines.folder import Store
from pytest_opprof.cli import main
from pytest_opprof.history.over_time import Point, find_shifts
from pytest_opprof.model.record import Conditions, Environment, RankWork, Record
from pytest_opprof.model.timing import Timing
from pytest_opprof.model.work import Count, Row, Work

RELEASED = Path(__file__).parents[2] / "released"


@pytest.fixture
def repository(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


def save(project, test, products=1, time_us=100, machine="linux", folder="baselines"):
    flops = 1000 * products
    row = Row("aten::mm", products, flops=flops, source="model.py:7", code="x @ w")
    work = Work({"flops": Count(flops, flops, flops)}, [row])
    environment = Environment("Linux", "x86_64", "Xeon", "", "3.11", "2.13.0")
    record = Record(None, Conditions("cpu", 1), environment, work, [Timing([time_us], [0], [0])])
    store = Store(project.path / folder, folder)
    store.save(machine, f"test_it.py::{test}", [record])
    return store.path(machine, f"test_it.py::{test}")


def page_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def test_changes_says_what_is_accepted_worst_first(repository, capsys):
    for test in ("grows", "slows", "stays"):
        save(repository, test)
    gone = [save(repository, "goes", 3), save(repository, "old_name", 5)]
    repository.commit()
    assert main(["changes"]) == 0
    assert capsys.readouterr().out == "baselines, compared with HEAD: no change\n"
    for path in gone:
        path.unlink()
    save(repository, "grows", 2)
    save(repository, "slows", time_us=130)
    save(repository, "new_name", 5)
    save(repository, "comes[`<b>@you`]", 7)

    assert main(["changes"]) == 0
    text = capsys.readouterr().out
    assert "1 with more work, 1 slower, 1 removed, 1 renamed, 1 new\n" in text
    assert "FLOPs 1 kFLOP -> 2 kFLOP (+100%)" in text
    assert "aten::mm   1 -> 2 calls   +1 kFLOP   model.py:7" in text
    assert "time 100 us -> 130 us (+30%)" in text
    assert "probably was test_it.py::old_name" in text
    assert "stays" not in text
    repository.commit()
    assert main(["changes", "HEAD~", "--markdown"]) == 0
    assert "**new** `` test_it.py::comes[`<b>@you`] ``" in capsys.readouterr().out


def test_changes_reads_every_rank(repository, capsys):
    def save_ranks(flops):
        first, second = (Work({"flops": Count(n, n, n)}) for n in (1000, flops))
        conditions, others = Conditions("cpu", 1, ranks=2), [RankWork([1], second)]
        record = Record(None, conditions, Environment(*[""] * 6), first, other_ranks=others)
        Store(repository.path / "baselines", "").save("linux", "test_it.py::test_step", [record])

    save_ranks(1000)
    repository.commit()
    save_ranks(64_000)
    main(["changes"])
    assert "on rank 1, FLOPs 1 kFLOP -> 64 kFLOP" in capsys.readouterr().out


def test_changes_names_a_damaged_file_and_does_not_call_it_removed(repository, capsys):
    path = save(repository, "step")
    repository.commit()
    path.write_text("<<<<<<< ours\n")
    assert main(["changes"]) == 2
    text = capsys.readouterr().out
    assert "step.json holds an unresolved merge conflict" in text
    assert "removed" not in text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tox.ini", "[pytest]\nopprof_baselines = perf/kept"),
        ("pyproject.toml", "\ufeff[tool.pytest.ini_options]\nopprof_baselines = 'perf/kept'"),
    ],
)
def test_the_configured_folder_is_found_from_below(repository, monkeypatch, capsys, name, text):
    repository.commit()
    assert main(["changes"]) == 2
    assert "there are no baselines in baselines" in capsys.readouterr().err
    (repository.path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(save(repository, "step", folder="perf/kept").parent)
    assert main(["changes"]) == 0
    assert "1 new" in capsys.readouterr().out


def test_both_commands_read_format_1_without_torch_or_pytest(repository):
    path = save(repository, "step")
    path.write_bytes((RELEASED / "format-1.json").read_bytes())
    repository.commit()
    path.unlink()
    script = (
        "import sys; sys.modules.update(torch=None, pytest=None)\n"
        "from pytest_opprof.cli import main\n"
        "sys.exit(main(['changes']) + main(['history', '--html=page.html']))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "removed" in output
    assert "over 1 commit" in output


def test_history_follows_the_baselines_through_merges_and_removals(repository, capsys):
    path = save(repository, "step")
    save(repository, "step", time_us=50, machine="faster")
    repository.commit("Begin </script>")
    repository.commit("Leave the baselines alone")
    repository.git("checkout", "-qb", "side")
    save(repository, "step", 2)
    repository.commit("Double it")
    repository.git("checkout", "-q", "main")
    repository.git("merge", "-q", "--no-ff", "side", "-m", "Merge")
    path.write_text("{")
    repository.commit("Damage it")
    save(repository, "step", 2)
    repository.commit("Mend it")
    path.unlink()
    repository.commit("Drop it")

    assert main(["history", "--html=page.html"]) == 0
    assert "with 1 shift\nnote: left out 1 unreadable version" in capsys.readouterr().out
    data = page_data(page := repository.path / "page.html")
    subjects = ["Begin </script>", "Merge", "Damage it", "Mend it", "Drop it"]
    assert [words for _, _, words in data["stops"]] == subjects
    faster, linux = data["charts"][0]["flops"]
    assert faster["points"] == [[0, 1000]]
    assert linux["points"] == [[0, 1000], [1, 2000], [2, None], [3, 2000], [4, None]]
    assert linux["shifts"] == [[1, True, "1 kFLOP → 2 kFLOP (+100%)"]]
    assert "example.invalid" not in page.read_text()


def write_nights(folder, times_us, machine="linux"):
    folder.mkdir(exist_ok=True)
    for night, time_us in enumerate(times_us, 1):
        entry = {"test": "test_it.py::<i>step", "device": "cpu", "machine": machine}
        entry |= {"verdict": "unchanged" if time_us else "unmeasured", "time_us": time_us}
        entry |= {"change": 0.25, "change_interval": [0.0, 0.5]}
        date = f"2025-01-{night:02}T00:00:00Z"
        document = {"format": 1, "commit": f"{night:02}" * 20, "date": date, "results": [entry]}
        (folder / f"{machine}-{99 - night}.json").write_text(json.dumps(document), "utf-8-sig")


def test_history_of_results_is_by_date_and_machine_with_intervals_and_shifts(tmp_path, capsys):
    write_nights(tmp_path / "runs", [100] * 5 + [None] + [120] * 4)
    write_nights(tmp_path / "runs", [200] * 10, "other")
    assert main(["history", str(tmp_path / "runs"), f"--html={tmp_path / 'page.html'}"]) == 0
    assert "20 runs, with 1 shift\nnote: left out 1 unmeasured" in capsys.readouterr().out
    linux, other = page_data(tmp_path / "page.html")["charts"][0]["time_us"]
    assert linux["points"][0] == [0, 100, 80, 120]
    assert (len(linux["points"]), len(other["points"]), other["shifts"]) == (9, 10, [])
    page = (tmp_path / "page.html").read_text()
    assert "opprof bisect 0505050505 0707070707 --" in page
    assert "<i>" not in page


def test_history_refuses_bad_input(repository, capsys):
    def refusal(*args):
        assert main(["history", *args]) == 2
        return capsys.readouterr().err

    repository.commit()
    assert "no commit holds baselines" in refusal("--html=page.html")
    assert "nope.json: No such file" in refusal("nope.json", "--html=page.html")
    assert "tox.ini is not a file from --opprof-json" in refusal("tox.ini", "--html=page.html")
    assert "could overwrite results" in refusal("--html", "first.json", "second.json")


def marks(levels, seed, noise=0.03):
    chance = random.Random(seed)
    times = [level * chance.lognormvariate(0, noise) for level in levels]
    return [shift.first_after for shift in find_shifts([Point(*one) for one in enumerate(times)])]


@pytest.mark.parametrize("seed", range(10))
def test_lasting_shifts_are_marked_and_accidents_are_not(seed):
    assert marks([1] * 100, seed) == []
    assert marks([1] * 100, seed, noise=0.2) == []
    assert marks([2] + [1] * 40 + [2, 2] + [1] * 40 + [2, 2], seed) == []
    assert marks([1] * 40 + [1.15] * 40, seed) == [pytest.approx(40, abs=1)]
    assert marks([1] * 40 + [1.3] * 6 + [1] * 40 + [1.5] * 3, seed) == [40, 46, 86]
