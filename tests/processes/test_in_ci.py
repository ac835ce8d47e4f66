"""A team's real CI: shallow clones, moved packages, native code, a slow base, other machines."""

import http.server
import json
import shlex
import shutil
import sys
import threading

import pytest
from project import edit_environment

from pytest_opprof.cli import main
from pytest_opprof.oldcode import clone as fetching
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError
from pytest_opprof.oldcode.project import changed_native_file
from pytest_opprof.oldcode.unpacking import SharedFiles, unpack_as_repository

TEST = "import model\ndef test_step(opprof): opprof(model.step)"


def write_model(project, time_us, subject=None):
    project.write(f"def step(): spend({time_us})", "model.py")
    return subject and project.commit(subject)


@pytest.fixture
def team(project):
    """Its baselines come from a laptop, at the commit `team.recorded`."""
    project.write(TEST)
    write_model(project, 1000, "start")
    project.git("config", "uploadpack.allowFilter", "true")
    project.update()
    project.move_baselines_to_another_cpu()
    project.recorded = project.commit("record")
    return project


@pytest.fixture
def job(project, tmp_path, monkeypatch):
    """Clones as a CI service would, and goes there."""

    def job(*options):
        shutil.rmtree(tmp_path / "job", ignore_errors=True)
        project.git("clone", "-q", *options, project.path.as_uri(), tmp_path / "job")
        monkeypatch.chdir(tmp_path / "job")
        return tmp_path / "job"

    return job


def check(project, *args, **settings):
    return project.check(*args, runs=2, subprocess=True, PYTHONPATH="", **settings)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options", [["--depth=1"], ["--filter=tree:0"], ["--depth=1", "--filter=blob:none"]]
)
@pytest.mark.slow(but_first_case=True)
def test_what_a_clone_lacks_is_fetched_and_its_git_folder_is_left_alone(team, job, options):
    (team.path / "large.bin").write_text("only between the baseline and today")
    (team.path / "later.py").write_text("LATER = 1")
    team.commit()
    (team.path / "large.bin").unlink()
    for _ in range(17):
        team.git("commit", "-qam", "more", "--allow-empty")
    write_model(team, 1250, "slower")
    before = files((folder := job(*options)) / ".git")
    run = check(team)
    assert (run.only["verdict"], run.only["baseline_commit"]) == ("regressed", team.recorded)
    assert f"fetching 1 file of commit {team.recorded[:10]} from origin" in run.text
    assert files(folder / ".git") == before
    assert "fetching" not in check(team).text


def test_a_cache_of_fetched_commits_serves_a_later_clone(team, job, tmp_path):
    cache = "-o", f"cache_dir={tmp_path / 'cache'}"
    for time_us, verdict in ((1001, "unchanged"), (1300, "regressed")):
        write_model(team, time_us, "edit")
        job("--depth=1")
        assert check(team, *cache).only["verdict"] == verdict


@pytest.mark.parametrize("ref", ["origin/main", "HEAD~2"])
@pytest.mark.slow(but_first_case=True)
def test_the_other_side_of_a_paired_run_is_fetched(team, job, ref):
    team.git("switch", "-qc", "topic")
    write_model(team, 1250, "slower"), team.commit()
    job("--depth=1", "--branch=topic")
    assert check(team, f"--opprof-against={ref}").only["verdict"] == "regressed"


@pytest.mark.slow
def test_a_shallow_clone_is_bisected(team, job, monkeypatch, tmp_path, capsys):
    culprit = write_model(team, 1250, "slower")
    team.commit("later")
    job("--depth=1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "")
    assert main(["bisect", team.recorded, "--", "--opprof-runs=2"]) == 1
    assert f"culprit: {culprit[:10]}" in capsys.readouterr().out


@pytest.fixture
def server():
    """Notes each request's token, and asks for a password or never answers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            """As git-lfs's batch interface."""
            wanted = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["objects"]
            link = {"download": {"href": f"http://{self.headers['Host']}/object"}}
            self.answer(json.dumps({"objects": [{**wanted[0], "actions": link}]}))

        def answer(self, text):
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.git-lfs+json")
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            if self.path == "/object":
                return self.answer("weights 1")
            tokens.append(self.headers["X-Token"])
            if "silent" in self.path:
                done.wait()
            else:
                self.send_response(401), self.send_header("WWW-Authenticate", "Basic")
                self.end_headers()

    tokens, done = [], threading.Event()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        threading.Thread(target=found.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{found.server_port}", tokens
        done.set(), found.shutdown()


@pytest.mark.parametrize(
    ("path", "why"), [("private", "terminal prompts disabled"), ("silent", "no answer within 1 s")]
)
def test_a_fetch_has_the_clones_credentials_and_neither_prompts_nor_hangs(
    project, server, tmp_path, monkeypatch, path, why
):
    address, tokens = server
    monkeypatch.setattr(fetching, "_FETCH_S", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    project.commit()
    project.git("remote", "add", "origin", f"{address}/{path}")
    project.git("config", "http.extraheader", "X-Token: secret")
    clone = Clone(project.path, lambda name: tmp_path, print)
    for _ in range(2):
        with pytest.raises(GitError, match=why):
            clone.find("origin/main")
    assert tokens == ["secret"]
    assert not [data for data in files(tmp_path).values() if b"secret" in data]


def unpacked(folder, commit, tmp_path):
    (tmp_path / "cache").mkdir()
    clone = Clone(folder, lambda name: tmp_path / "cache", print)
    unpack_as_repository(clone, clone.find(commit), tmp_path / "old", SharedFiles())
    return tmp_path / "old"


def test_a_sparse_clone_fetches_only_its_own_folders(project, job, tmp_path):
    for version in "12":
        for name in ("src/model.py", "videos/clip.py"):
            project.write(f"{name} {version}", name)
        project.commit()
    project.git("config", "uploadpack.allowFilter", "true")
    folder = job("--filter=blob:none", "--sparse")
    project.git("sparse-checkout", "set", "src", cwd=folder)
    old = unpacked(folder, "HEAD~", tmp_path)
    assert ((old / "src/model.py").read_text()[-1], (old / "videos").exists()) == ("1", False)


def test_a_shallow_submodule_is_completed_too(project, job, tmp_path):
    (kernels := tmp_path / "kernels").mkdir()
    project.git("init", "-q", cwd=kernels)
    project.commit()
    local = "-c", "protocol.file.allow=always"
    for version in "12":
        (kernels / "kernel.py").write_text(version)
        project.git("add", "-A", cwd=kernels), project.git("commit", "-qm", version, cwd=kernels)
        change = ["add", kernels.as_uri()] if version == "1" else ["update", "--remote"]
        project.git(*local, "submodule", "-q", *change)
        project.commit()
    folder = job("--depth=1")
    project.git(*local, "submodule", "-q", "update", "--init", "--depth=1", cwd=folder)
    assert (unpacked(folder, "HEAD~", tmp_path) / "kernels/kernel.py").read_text() == "1"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
@pytest.mark.parametrize(("skip", "begins"), [("1", "version https"), ("0", "weights 1")])
def test_large_files_are_as_the_work_tree_has_them(
    project, job, server, tmp_path, monkeypatch, skip, begins
):
    project.git("lfs", "install", "--skip-repo")
    (project.path / ".gitattributes").write_text("*.pt filter=lfs -text")
    for version in "12":
        (project.path / "model.pt").write_text(f"weights {version}")
        project.commit()
    with monkeypatch.context() as patch:
        patch.setenv("GIT_LFS_SKIP_SMUDGE", skip)
        folder = job("--depth=2")
    project.git("config", "lfs.url", server[0], cwd=folder)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    before = files(folder / ".git")
    assert (unpacked(folder, "HEAD~", tmp_path) / "model.pt").read_text().startswith(begins)
    assert files(folder / ".git") == before


def test_a_worktree_is_a_repository_too(team, tmp_path, monkeypatch):
    write_model(team, 1250, "slower")
    team.git("worktree", "add", "-q", tmp_path / "tree")
    monkeypatch.chdir(tmp_path / "tree")
    assert check(team).only["verdict"] == "regressed"


def test_git_refusing_a_containers_workspace_is_named(team):
    write_model(team, 1001, "edit")
    result = check(team, "--cache-clear", GIT_TEST_ASSUME_DIFFERENT_OWNER=1).only
    assert (result["verdict"], "safe.directory" in result["reason"]) == ("not_compared", True)


@pytest.mark.parametrize(
    ("time_us", "verdict"), [(None, "unchanged"), (1001, "unchanged"), (1250, "regressed")]
)
@pytest.mark.slow(but_first_case=True)
def test_code_is_judged_on_todays_packages(team, time_us, verdict):
    edit_environment(team.baseline_file(), torch="2.0.0")
    team.commit()
    time_us and write_model(team, time_us)
    run = team.check(runs=2)
    assert run.only["verdict"] == verdict
    assert ("from torch 2.0.0 was not timed" in run.text) == (verdict == "unchanged")


def test_stored_times_still_catch_an_upgrade_that_slows_both_sides(project):
    project.write(source := "def test_step(opprof): opprof(spend, 1000 * setting('SLOW'))")
    project.update(runs=None)
    edit_environment(project.baseline_file(), torch="2.0.0")
    project.commit()
    project.write(f"{source}  # a comment")
    run = project.check(runs=None, SLOW=1.5)
    assert (run.only["verdict"], run.only["compared_with"]) == ("regressed", "samples")
    assert "torch 2.0.0 ->" in run.text


BUILD = """
import os, pathlib
pathlib.Path("_built.py").write_text(pathlib.Path("kernel.c").read_text())
print("error: no compiler") or exit(1) if "BROKEN" in os.environ else None
print(file=open(os.environ["BUILDS"], "a"))
"""
BUILD_FLAG = f"--opprof-build={shlex.quote(sys.executable)} build.py"


@pytest.fixture
def native(project, tmp_path, monkeypatch):
    """Its "compiler" copies the source to an ignored module."""
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))

    def change(time_us):
        for name in ("kernel.c", "_built.py"):
            (project.path / name).write_text(f"TIME_US = {time_us}")
        return project.commit()

    (project.path / "build.py").write_text(BUILD)
    (project.path / ".gitignore").write_text("_built.py")
    project.write("import _built\ndef test_step(opprof): opprof(spend, _built.TIME_US)")
    change(1000)
    project.update()
    project.move_baselines_to_another_cpu()
    project.commit()
    return change


@pytest.mark.slow
def test_the_old_side_is_built_once(project, native, tmp_path):
    native(1600)
    assert "--opprof-build=" in project.check(runs=2).only["reason"]
    failed = project.check(BUILD_FLAG, runs=2, BROKEN=1).only
    assert (failed["verdict"], "error: no compiler" in failed["reason"]) == ("not_compared", True)
    for _ in range(2):
        assert project.check(BUILD_FLAG, runs=2).only["change"] == pytest.approx(0.6, abs=0.01)
    assert len((tmp_path / "builds").read_text()) == 1


@pytest.mark.slow
def test_a_build_finds_shared_paths_and_its_products_outlast_the_run(project, native):
    (project.path / "build.py").write_text(
        "import os\n"
        "open('_core.py', 'w').write(open('vendor/x.h').read() + open('kernel.c').read())\n"
        "open('_built.py', 'w').write(f'exec(open({os.path.abspath(\"_core.py\")!r}).read())')"
    )
    (project.path / ".gitignore").write_text("_built.py\nvendor")
    (project.path / "vendor").mkdir()
    (project.path / "vendor/x.h").write_text("")
    project.update()
    project.commit()
    native(1600)
    for _ in range(2):
        run = project.check(BUILD_FLAG, "-o", "opprof_shared_paths=vendor", runs=2)
        assert run.only["compared_with"] == "source"


@pytest.mark.parametrize("file", ["Makefile", "cmake/flags.cmake", "csrc/k.inl", "csrc/k.jinja"])
def test_whatever_a_build_reads_counts_as_native_source(file):
    old = {"csrc/k.c": "1", "README.md": "1", file: "1"}
    assert changed_native_file(old, old | {file: "2"}) == file
    assert changed_native_file(old, old | {"README.md": "2"}) is None


def test_a_build_that_would_install_the_old_code_is_refused(project):
    assert "must not install" in project.check("--opprof-build=pip install -e .").text


def test_native_source_that_the_step_does_not_use_costs_no_verdict(team):
    (team.path / "kernel.cu").write_text("int one;")
    assert team.check(runs=2).only["compared_with"] == "source"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "unchanged"), (2, "regressed")])
@pytest.mark.slow(but_first_case=True)
def test_after_a_native_change_on_the_base_later_changes_are_held_to_the_base(
    project, native, factor, verdict
):
    base = native(1001)
    project.write(f"import _built\ndef test_step(opprof): opprof(spend, {factor} * _built.TIME_US)")
    project.commit()
    result = project.check(f"--opprof-base={base}", runs=2).only
    assert (result["verdict"], result["baseline_commit"]) == (verdict, base)


@pytest.mark.parametrize(
    ("base_us", "own_us", "passes"), [(1300, 1310, True), (1300, 1600, False), (1080, 1160, False)]
)
@pytest.mark.slow(but_first_case=True)
def test_a_change_fails_only_for_what_it_adds(team, base_us, own_us, passes):
    base = write_model(team, base_us, "on main")
    team.git("switch", "-qc", "topic")
    write_model(team, own_us, "on the branch")
    run = team.check("--opprof-base=main", runs=4)
    assert (run.ret, run.only["base_at_fault"]) == ((0, base) if passes else (1, None))
    assert (f"opprof bisect {team.recorded[:10]} {base[:10]}" in run.text) == passes


def test_on_github_the_base_is_the_merge_commits_parent_and_its_own_run_stays_red(team, job):
    team.git("switch", "-qc", "topic")
    (team.path / "README.md").write_text("Only prose")
    team.commit()
    team.git("switch", "-q", "main")
    base = write_model(team, 1300, "slower")
    job("--depth=1")
    assert check(team, "--opprof-base=origin/main").ret == 1
    team.git("switch", "-qc", "merged")
    team.git("merge", "-q", "--no-edit", "topic")
    job("--depth=1", "--branch=merged")
    github = {"GITHUB_BASE_REF": "main", "GITHUB_REF": "refs/pull/7/merge"}
    run = check(team, GITHUB_SHA=team.git("rev-parse", "HEAD"), **github)
    assert (run.ret, run.only["base_at_fault"]) == (0, base)
    assert f"the base, {base[:10]}, is at fault" in run.text
    assert check(team, CI_MERGE_REQUEST_DIFF_BASE_SHA=base).ret == 0


@pytest.mark.parametrize("file", ["ci.yml", "prompt.md"])
def test_a_sound_base_is_not_blamed_for_what_a_change_sets_outside_the_code(project, file):
    project.write("""
    def test_step(opprof):
        x = torch.ones(int(setting("SIZE")) * len(open("prompt.md").read()), 64)
        opprof(torch.mm, x, x.T)
    """)
    (project.path / "prompt.md").write_text("a" * 32)
    project.update("--opprof-work-only")
    project.commit()
    project.git("switch", "-qc", "topic")
    (project.path / file).write_text("a" * 64)
    project.commit()
    size = 2 if file == "ci.yml" else 1
    assert project.check("--opprof-work-only", "--opprof-base=main", SIZE=size).ret == 1


@pytest.mark.slow
def test_a_regressed_base_is_at_fault_although_the_change_edits_its_requirements(team):
    base = write_model(team, 1300, "on main")
    team.git("switch", "-qc", "topic")
    (team.path / "requirements.txt").write_text("torch")
    team.commit()
    assert team.check("--opprof-base=main", runs=4).only["base_at_fault"] == base


def test_the_bases_own_run_stays_red_beside_a_generated_file(team):
    write_model(team, 1300, "on main")
    (team.path / "_version.py").write_text("")
    assert team.check("--opprof-base=main", runs=4).ret == 1


def test_a_base_that_was_never_held_to_the_baseline_excuses_nothing(team):
    team.git("switch", "-qc", "topic")
    write_model(team, 500)
    team.update()
    team.commit("faster")
    write_model(team, 1000, "slow again")
    assert team.check("--opprof-base=main", runs=2).ret == 1


@pytest.mark.parametrize("committed", [True, False])
@pytest.mark.slow(but_first_case=True)
def test_a_moved_test_is_paired_with_its_old_self(team, committed):
    (team.path / "test_it.py").unlink()
    team.write(TEST.replace("test_step", "test_forward"), "test_moved.py")
    write_model(team, 1250)
    command = team.check().only["notes"][-1].partition("To carry its baseline over: ")[2]
    assert team.pytester.run("sh", "-c", command).ret == 0
    committed and team.commit()
    result = team.check("--cache-clear", runs=2).only
    assert (result["verdict"], result["baseline_commit"]) == ("regressed", team.recorded)


def test_a_second_machines_first_update_says_what_it_accepts(team, capsys):
    write_model(team, 2000, "slower")
    run = team.update(runs=2)
    assert (run.ret, run.only["verdict"], run.only["stored"]) == (0, "regressed", True)
    assert "in place of the baseline from Another CPU" in run.text
    capsys.readouterr()
    assert main(["changes"]) == 0
    assert "slower: test_it.py::test_step" in capsys.readouterr().out
