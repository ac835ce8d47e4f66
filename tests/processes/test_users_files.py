"""No run may change, lose or expose a file of the user's, whatever the old code does."""

import os
import stat

import pytest
from project import STEP

from pytest_opprof.cli import main

WORK_ONLY = "--opprof-work-only"
DESTRUCTIVE = """
    import pathlib, shutil
    def test_step(opprof):
        for folder in ("checkpoints", "linked", "alias") if IN_REPLICA else ():
            torch.save(torch.ones(1), f"{folder}/large.pt")
            shutil.rmtree(f"{folder}/run", ignore_errors=True)
            for file in pathlib.Path(folder).glob("small.*"):
                file.unlink()
        for name in ("results.csv", "../beside.txt") if IN_REPLICA else ():
            pathlib.Path(os.environ["PWD"], name).write_text("from the old code")
        opprof(spend, 1000)
"""


def write_large(path):
    with path.open("wb") as file:
        file.truncate(200 << 20)  # sparse, so it takes no room


def describe(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("how", ["check", "paired", "paired from the folder above"])
def test_old_code_cannot_change_the_users_files(project, tmp_path, monkeypatch, how):
    (project.path / ".gitignore").write_text("checkpoints\nalias")
    (project.path / "linked").symlink_to(tmp_path)
    project.write(DESTRUCTIVE)
    project.update()
    project.commit()
    project.write(STEP)
    for folder in (project.path / "checkpoints", tmp_path):
        (folder / "run").mkdir(parents=True)
        for name in ("small.pt", "run/log"):
            (folder / name).write_text("a week of training")
        write_large(folder / "large.pt")
    (project.path / "alias").symlink_to("checkpoints")
    (project.path / "results.csv").write_text("mine")
    before = describe(project.path / "checkpoints", tmp_path)

    args = ["--opprof" if how == "check" else "--opprof-against=HEAD"]
    if "above" in how:
        monkeypatch.chdir(project.path.parent)
        args.append(project.path.name)
    result = project.run(
        *args, "-o", "opprof_tolerance=0.1", runs=2, subprocess=True, PWD=os.getcwd()
    ).only

    assert (result["verdict"], result["compared_with"] in ("source", "ref")) == ("unchanged", True)
    assert describe(project.path / "checkpoints", tmp_path) == before
    assert (project.path / "results.csv").read_text() == "mine"
    assert not any((project.path.parent / name).exists() for name in ("beside.txt", "results.csv"))


@pytest.mark.parametrize(
    "use",
    [
        "open('data/large.bin').close(); opprof(spend, 1000)",
        "opprof(spend, 1000 if os.path.exists('data/large.bin') else 9000)",
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_a_large_file_that_the_old_side_misses_is_named_and_can_be_shared(project, use):
    (project.path / ".gitignore").write_text("data")
    project.write(f"def test_step(opprof): open('data/small.txt').close(); {use}")
    project.commit()
    (project.path / "data").mkdir()
    (project.path / "data/small.txt").touch()
    write_large(project.path / "data/large.bin")
    run = project.run("--opprof-against=HEAD")
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "data/large.bin" in run.only["reason"]
    assert "opprof_shared_paths" in run.only["reason"]
    project.pytester.makeini("[pytest]\nopprof_shared_paths = data/large.bin")
    assert project.run("--opprof-against=HEAD", runs=None).only["verdict"] == "unchanged"


@pytest.mark.slow
def test_a_neighbour_of_the_project_that_the_old_side_misses_is_named(project, tmp_path):
    neighbour = f"../{tmp_path.name}"
    (tmp_path / "cache").touch()
    project.write(f"def test_step(opprof): opprof(spend, 1 + os.path.exists('{neighbour}/cache'))")
    project.commit()
    assert f"looked for {neighbour}" in project.run("--opprof-against=HEAD").only["reason"]
    shared = project.run("--opprof-against=HEAD", "-o", f"opprof_shared_paths={neighbour}")
    assert shared.only["change"] == pytest.approx(0, abs=0.01)


def test_old_code_may_sweep_its_folder_and_ask_git_for_its_commit(project):
    (project.path / ".gitignore").write_text("*.bin")
    project.write("""
        import glob, subprocess
        def test_step(opprof):
            glob.glob("**/*.yaml", recursive=True)
            assert subprocess.check_output(["git", "describe", "--tags"]) == b"v1\\n"
            opprof(spend, 1000)
    """)
    project.commit()
    project.git("tag", "v1")
    for name in ("large.bin", os.fsdecode(b"\xe9.bin")):
        write_large(project.path / name)
    assert project.run("--opprof-against=HEAD", WORK_ONLY).only["verdict"] == "unchanged"


def test_bisect_copies_nothing_through_an_old_commits_link(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p opprof")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (disk := tmp_path / "disk/fixtures").mkdir(parents=True)
    (disk / "labels.csv").write_text("the only copy")
    (project.path / ".gitignore").write_text("large.bin")
    write_large(project.path / "large.bin")
    project.pytester.makeini("[pytest]\nopprof_shared_paths = large.bin")
    project.write(f"open('large.bin').close(){STEP}")
    (project.path / "data").symlink_to(disk.parent)
    good = project.commit()
    (project.path / "data").unlink()
    project.write("", "data/fixtures/tiny.py")
    project.commit()
    assert main(["bisect", good, "--copy=data/fixtures", "--", WORK_ONLY]) == 0
    assert [path.name for path in disk.iterdir()] == ["labels.csv"]


def test_a_snapshot_is_private_and_goes_with_its_last_baseline(project):
    def copies():
        files = (path for path in (project.path / ".pytest_cache").rglob("*") if path.is_file())
        return [path for path in files if b"a secret" in path.read_bytes()]

    project.write(STEP)
    (project.path / "secrets.yaml").write_text("token: a secret")
    project.update()
    (copy,) = copies()
    assert not copy.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    (project.path / "secrets.yaml").unlink()
    project.update("--opprof-baselines=others")
    assert copies()
    project.update(SLOW=2)
    assert not copies()


def test_packages_and_builds_that_have_long_been_unused_are_removed(project):
    project.write(STEP)
    cache = project.path / ".pytest_cache/d"
    names = ["opprof-packages/py/old==1", "opprof-builds/old", "opprof-packages/py/recent==1"]
    for name in names:
        (cache / name / "content").mkdir(parents=True)
    for name in names[:2]:
        os.utime(cache / name, (0, 0))
    project.check(WORK_ONLY)
    assert [path.parent for path in cache.rglob("content")] == [cache / names[2]]


@pytest.mark.parametrize(
    "trouble", ["--opprof-against=nowhere", "--opprof-runs=0", "--no-flag", ""]
)
def test_a_run_that_cannot_start_leaves_no_earlier_results(project, trouble):
    project.write(STEP)
    args = ["--opprof", "--opprof-markdown=out.md", "--opprof-json=out.json"]
    files = [project.path / name for name in ("out.md", "out.json", "reports/opprof.html")]
    project.run(*args)
    project.run(*args, "--collect-only")
    assert all(file.exists() for file in files)
    if not trouble:
        project.pytester.makeconftest("import nothing_of_this_name")
    assert project.run(*args, *trouble.split(), runs=None).ret == pytest.ExitCode.USAGE_ERROR
    assert not any(file.exists() for file in files)


def test_the_job_summary_is_added_to_once(project, tmp_path):
    project.write(STEP)
    (summary := tmp_path / "summary").write_text("from an earlier command\n")
    project.check(f"--opprof-markdown={summary}", GITHUB_STEP_SUMMARY=summary)
    assert summary.read_text().startswith("from an earlier command\n### opprof: 1 new")
    assert summary.read_text().count("### opprof") == 1


def test_a_baseline_of_generated_code_holds_no_path_of_this_machine(project):
    project.write("""
        name = f"<eval_with_key>.1 from {__file__}:3 in forward"
        exec(compile("def forward(x): return torch.relu(x)", name, "exec"))
        def test_step(opprof): opprof(forward, torch.ones(4))
    """)
    project.update()
    assert "<eval_with_key>" in project.baseline_file().read_text()
    assert str(project.path) not in project.baseline_file().read_text()
