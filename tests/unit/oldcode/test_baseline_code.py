"""Which code a baseline stands for, in real repositories."""

import json

import pytest
from project import STEP

from pytest_opprof.baselines.format import decode
from pytest_opprof.oldcode import project as project_files
from pytest_opprof.oldcode.baseline_code import CodeFinder
from pytest_opprof.oldcode.cache import SNAPSHOTS, load_snapshot
from pytest_opprof.oldcode.checkout import supply_checkout
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.installed import find_copies, stale_copy_notes
from pytest_opprof.oldcode.unpacking import SharedFiles
from pytest_opprof.options import read_settings


@pytest.fixture
def recorded(project):
    project.write(STEP)
    project.update()
    return project


def edit(project, name="model.py"):
    path = project.path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("# edited\n")


def find(project, *args):
    config = project.pytester.parseconfigure("-p", "opprof", *args)
    (record,) = decode((file := project.baseline_file()).read_bytes()).measurements
    return CodeFinder(config, read_settings(config)).find(file, record.slot)


def test_the_commit_that_brought_the_baseline_in(recorded):
    commit = recorded.commit()
    assert find(recorded).same
    edit(recorded)
    assert (find(recorded).same, find(recorded).commit) == (False, commit)
    recorded.commit()
    assert (find(recorded).same, find(recorded).commit) == (False, commit)


def test_a_branch_that_merges_a_new_baseline_is_not_its_code(recorded):
    recorded.commit()
    recorded.git("branch", "slow")
    recorded.update(SLOW=0.5)
    on_main = recorded.commit()
    recorded.git("switch", "-q", "slow")
    edit(recorded)
    recorded.commit()
    recorded.git("merge", "-q", "--no-edit", "main")
    assert find(recorded).commit == on_main


def test_moving_or_reformatting_a_baseline_accepts_nothing(recorded):
    commit = recorded.commit()
    edit(recorded)
    file = recorded.baseline_file()
    file.write_text(json.dumps(json.loads(file.read_text()), indent=8, sort_keys=True))
    assert find(recorded).commit == commit
    recorded.commit()
    file.write_text(json.dumps(json.loads(file.read_text())))
    (folder,) = (recorded.path / "baselines").iterdir()
    folder.rename(folder.with_name("renamed"))
    recorded.commit()
    assert find(recorded).commit == commit


def test_a_shallow_clone_knows_equal_code_but_has_no_commit(recorded):
    recorded.commit()
    recorded.update(SLOW=2)
    (recorded.path / ".git/shallow").write_text(recorded.commit() + "\n")
    assert find(recorded, "--cache-clear").same
    edit(recorded)
    (recorded.path / ".git/shallow").write_text(recorded.commit() + "\n")
    assert "fetch-depth: 0" in find(recorded).unavailable


def test_commits_that_differ_only_in_baselines_share_an_old_side(recorded):
    recorded.commit()
    recorded.update("--opprof-machine=other")
    recorded.commit()
    edit(recorded, "later.py")
    config = recorded.pytester.parseconfigure("-p", "opprof")
    finder = CodeFinder(config, read_settings(config))
    first, second = (
        finder.find(file, decode(file.read_bytes()).measurements[0].slot)
        for file in recorded.path.glob("baselines/*/*/*.json")
    )
    assert (first.side, first.commit != second.commit) == (second.side, True)


@pytest.mark.parametrize("has_git", [True, False])
def test_a_snapshot_keeps_only_source_that_git_lacks(project, tmp_path, has_git):
    project.write(STEP)
    for name in ("kept.py", "gone.py", "model.py"):
        (project.path / name).write_text(f"# {name}\n")
    if has_git:
        project.commit()
    (project.path / "gone.py").unlink()
    (project.path / "weights.pt").write_bytes(bytes(5000))
    for name in ("model.py", "lib/new.py", "env/pyvenv.cfg", "env/lib/other.py"):
        edit(project, name)
    project.update()
    before = (project.path / "model.py").read_text()
    for name in ("model.py", "lib/later.py"):
        edit(project, name)

    snapshot = load_snapshot(
        project.path / ".pytest_cache/d" / SNAPSHOTS, find(project).side.snapshot
    )
    assert ("kept.py" in snapshot.changed) == (not has_git)
    assert not [path for path in snapshot.changed if path.startswith(("env", "weights"))]
    snapshot.unpack(Clone(project.path, lambda name: None, print), tmp_path / "old", SharedFiles())
    files = project_files.scan_project(project.path).files
    supply_checkout(project.path, tmp_path / "old", files, (), {}, SharedFiles())
    assert (tmp_path / "old/model.py").read_text() == before
    names = ("kept.py", "lib/new.py", "weights.pt", "gone.py", "lib/later.py")
    assert [name for name in names if (tmp_path / "old" / name).exists()] == list(names[:3])
    assert "the baseline is not committed" in find(project, "--cache-clear").unavailable


def test_a_huge_folder_without_git_is_refused(recorded, monkeypatch):
    monkeypatch.setattr(project_files, "_MOST_ENTRIES", 3)
    assert "run `git init`" in find(recorded).unavailable


def test_a_folder_that_its_repository_ignores_is_a_project_of_its_own(project):
    (project.path / ".gitignore").write_text("copy")
    project.commit()
    edit(project, "copy/model.py")
    assert list(project_files.scan_project(project.path / "copy").files) == ["model.py"]


@pytest.mark.parametrize(
    ("installed_as", "content", "from_project", "expected"),
    [
        ("pkg", "new", False, [("lib/pkg", False)]),
        ("renamed", "new", True, [("lib/pkg", False)]),
        ("pkg", "old", True, [("lib/pkg", True)]),
        ("pkg", "a namesake", False, []),
    ],
)
def test_installed_copies(tmp_path, installed_as, content, from_project, expected):
    root, site = tmp_path / "project", tmp_path / "site"
    for folder, text in ((root / "lib/pkg", "new"), (site / installed_as, content)):
        folder.mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder / "core.py").write_text(text)
    (info := site / "pkg-1.dist-info").mkdir()
    (info / "RECORD").write_text(f"{installed_as}/core.py,,\n")
    url = (root if from_project else site).as_uri()
    (info / "direct_url.json").write_text(json.dumps({"url": url}))
    copies = find_copies(root, ["lib/pkg/__init__.py", "lib/pkg/core.py"], [site, root / "lib"])
    assert [(copy.source, copy.stale) for copy in copies] == expected
    assert len(stale_copy_notes(copies, [site / installed_as / "core.py"])) == (content == "old")
