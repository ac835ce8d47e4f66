import itertools
import sysconfig
import tempfile
import venv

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
    project.write(TEST)
    write_library(project, 1000, budget_us=1)
    project.commit("first")
    return project


def test_a_ref_is_compared_in_turns_and_the_checkout_is_left_alone(repository):
    write_library(repository, 1)
    repository.git("stash", "-q")
    write_library(repository, 1100)
    repository.git("add", "src")
    repository.write("def test_added(opprof): opprof(spend, 100)", "test_new.py")

    def state():
        status = repository.git("--no-optional-locks", "status", "--porcelain")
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
    assert sum(one != other for one, other in itertools.pairwise(turns)) > 30


def test_a_folder_with_equal_code_is_unchanged(repository, tmp_path):
    write_library(repository, 1000)
    repository.git("clone", "-q", ".", str(tmp_path / "other"))
    before = set(tmp_path.rglob("*"))
    result = repository.run(f"--opprof-against={tmp_path / 'other'}", runs=None).only
    assert (result["verdict"], result["compared_with"]) == ("unchanged", "ref")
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
@pytest.mark.real_start
@pytest.mark.slow(but_first_case=True)
def test_an_installed_project_does_not_leak_into_the_other_side(
    repository, monkeypatch, tmp_path, install
):
    """Field case: an editable install, in both of its forms, and two other ways in."""
    repository.pytester.makeini("[pytest]")
    repository.git("mv", "src", "lib")
    repository.commit("rely on the install")
    write_library(repository, 1000, extra="torch.ones(100_000)", folder="lib")
    site, source = tmp_path / "site-packages", repository.path / "lib"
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
        assert run.only["culprits"][0]["source"] == "lib/library/__init__.py:6"


def test_a_test_that_fails_on_the_other_side_is_not_compared(repository):
    write_library(repository, 1000, extra="1 / 0")
    repository.commit("break it")
    write_library(repository, 1000, budget_us=2000)
    run = repository.run("--opprof-against=HEAD")
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "in the old code the test failed (ZeroDivisionError" in run.only["reason"]


@pytest.mark.parametrize(
    ("trouble", "time_us", "verdict", "reason"),
    [
        ("os._exit(3)", 1000, "not_compared", "exited with status 3 on this side, and not with"),
        ("1 / 0", 18_000, "regressed", "unconfirmed: in a replica the test failed"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_trouble_on_this_side_alone_is_no_pass(repository, trouble, time_us, verdict, reason):
    write_library(repository, time_us, extra=f"IN_REPLICA and {trouble}")
    run = repository.run("--opprof-against=HEAD", runs=None)
    assert (run.ret, run.only["verdict"]) == (1, verdict)
    assert reason in run.only["reason"]


@pytest.mark.slow
def test_another_interpreter_prefers_its_own_libraries_to_this_sides_pythonpath(
    repository, tmp_path
):
    repository.pytester.makeini("[pytest]")
    write_library(repository, 2000)
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "ours.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    write_library(repository, 1000, folder=site)
    flag = f"--opprof-against-python={tmp_path / 'env/bin/python'}"
    result = repository.run(flag, subprocess=True, PYTHONPATH=repository.path / "src").only
    assert (result["verdict"], result["change"]) == ("regressed", pytest.approx(1, abs=0.01))


FALLS_BACK = """
    try:
        from library._fast import TIME_US as BEST_US
    except ImportError:
        BEST_US = 10_000
    TIME_US, BUDGET_US = {} * BEST_US, None
    def step(): spend(TIME_US)
"""


@pytest.mark.parametrize("case", ["ref", "folder", "native source changed"])
@pytest.mark.slow(but_first_case=True)
def test_an_ignored_build_product_serves_the_other_side_too(repository, tmp_path, case):
    (repository.path / ".gitignore").write_text("_fast.py")
    (repository.path / "src/library/_fast.py").write_text("TIME_US = 1000")
    (repository.path / "fast.c").write_text("int one;")
    repository.write(FALLS_BACK.format(1), "src/library/__init__.py")
    repository.commit()
    repository.git("clone", "-q", ".", tmp_path / "other")
    repository.write(FALLS_BACK.format(3), "src/library/__init__.py")
    if case == "native source changed":
        (repository.path / "fast.c").write_text("int two;")
    against = tmp_path / "other" if case == "folder" else "HEAD"
    result = repository.run(f"--opprof-against={against}").only
    if case == "native source changed":
        assert result["verdict"] == "not_compared"
        assert "library._fast (src/library/_fast.py)" in result["reason"]
    else:
        assert (result["verdict"], result["change"]) == ("regressed", pytest.approx(2, abs=0.02))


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
    repository.git("commit", "-qm", "second", "--allow-empty")
    (repository.path / ".git/shallow").write_text(repository.git("rev-parse", "HEAD"))
    assert "fetch-depth: 0" in repository.run("--opprof-against=HEAD~1").text
