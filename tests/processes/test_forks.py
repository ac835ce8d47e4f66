"""Replicas are forks, except where a fork would differ from a process that started afresh."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nothing is forked elsewhere")
NOTE = "print({}, file=open(os.environ['LOG'], 'a'))"


def lines(path):
    return path.read_text().splitlines()


def test_one_process_collects_for_all_replicas_of_a_side(project, tmp_path):
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write(f"\nimport os\ndef pytest_sessionfinish(): {NOTE.format(1)}")
    project.write("def test_step(opprof): opprof(spend, 1000)")
    result = project.update(runs=None, LOG=tmp_path / "log").only
    assert (result["processes"], len(lines(tmp_path / "log"))) == (3, 2)


def test_a_failure_is_confirmed_under_a_second_hash_seed(project, tmp_path):
    source = f"""
        def test_step(opprof):
            IN_REPLICA and {NOTE.format("os.environ['PYTHONHASHSEED']")}
            opprof(spend, TIME_US)
    """
    project.write(source.replace("TIME_US", "1000"))
    project.commit()
    project.write(source.replace("TIME_US", "1500"))
    run = project.run("--opprof-against=HEAD", runs=None, LOG=tmp_path / "log")
    assert (run.only["verdict"], len(set(lines(tmp_path / "log")))) == ("regressed", 2)


@pytest.mark.parametrize(
    ("at_import", "in_test"),
    [
        ("data = open(__file__, 'rb', 0)", "assert data.read(6) == b'import'"),
        (
            "from concurrent.futures import ThreadPoolExecutor\n"
            "pool = ThreadPoolExecutor(1); pool.submit(int).result()",
            "pool.submit(int).result(timeout=5)",
        ),
        ("", "tmp_path_factory.mktemp('data', numbered=False)"),
    ],
    ids=["an open file", "a thread", "a temporary folder"],
)
def test_replicas_share_nothing_that_would_break_them(project, at_import, in_test):
    test = f"def test_step(opprof, tmp_path_factory):\n {in_test}\n opprof(spend, 1000)"
    project.write(f"{at_import}\n{test}")
    assert project.update("--opprof-strict", runs=None, subprocess=True).only["processes"] == 3


@pytest.mark.real_start
@pytest.mark.slow
def test_a_variable_that_is_set_before_torch_is_imported_still_takes_effect(project, tmp_path):
    project.pytester.makeconftest(
        "import os; os.environ['TORCH_COMPILE_JOB_ID'] = 'mine'; import torch"
    )
    note = NOTE.format("torch.compiler.config.job_id")
    project.write(f"def test_step(opprof): {note}; opprof(int)")
    project.update(runs=2, subprocess=True, LOG=tmp_path / "log")
    assert lines(tmp_path / "log") == ["mine", "mine"]


def test_the_projects_own_version_of_a_package_that_torch_imports_is_used(project, tmp_path):
    project.write("", "vendored/numpy.py")
    project.write(f"""
        sys.path.insert(0, os.path.abspath("vendored"))
        IN_REPLICA and {NOTE.format("'collected'")}
        def test_step(opprof): opprof(spend, 1000)
    """)
    project.update(runs=2, subprocess=True, LOG=tmp_path / "log")
    assert lines(tmp_path / "log") == ["collected"] * 2  # in a fork, and then afresh


@pytest.mark.slow
def test_checkouts_of_several_commits_hold_a_file_once(project, tmp_path):
    (project.path / "weights.bin").write_bytes(bytes(5000))
    source = f"""
        @pytest.mark.parametrize("number", range(2))
        def test_step(opprof, number):
            {NOTE.format("os.stat('weights.bin').st_ino")}
            opprof(spend, 1000)
    """
    project.commit()
    for number in range(2):
        project.write(source + f"    # version {number}")
        project.update(f"test_it.py::test_step[{number}]", LOG=tmp_path / "unread")
        project.commit()
    project.write(source)
    run = project.check(runs=None, LOG=tmp_path / "log")
    assert len({result["baseline_commit"] for result in run.results}) == 2
    assert len(set(lines(tmp_path / "log"))) == 2  # the user's own, and that of the checkouts


def test_a_seed_that_a_module_sets_holds_in_every_process(project):
    project.write("""
    import random
    random.seed(0)
    def test_step(opprof):
        print(random.random(), file=open("drawn", "a"))
        opprof(spend, 1000)
    """)
    project.update(runs=3)
    drawn = (project.path / "drawn").read_text().split()
    assert drawn == drawn[:1] * 3
