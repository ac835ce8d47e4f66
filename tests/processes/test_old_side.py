"""The old side runs the old code and nothing else, under the same conditions as the new."""

import pytest
from project import STEP

PAIRED, WORK_ONLY = "--opprof-against=HEAD", "--opprof-work-only"


@pytest.mark.parametrize(
    ("file", "args"),
    [
        ("conftest.py", []),
        ("conftest.py", ["-n1"]),
        pytest.param("early.py", ["-p", "early"], marks=pytest.mark.real_start),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_a_variable_that_the_new_code_sets_stays_on_its_side(project, file, args):
    project.write("def test_step(opprof): opprof(torch.ones, int(setting('SIZE')))")
    (project.path / "early.py").touch()
    project.commit()
    with (project.path / file).open("a") as code:
        code.write("\nimport os; os.environ['SIZE'] = '100000'")
    result = project.run(PAIRED, WORK_ONLY, *args, subprocess=True).only
    assert (result["verdict"], result["metric"]) == ("regressed", "allocated_bytes")


FINDER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "library":
            return importlib.machinery.PathFinder.find_spec(name, [{src!r}])
sys.meta_path.insert(0, Finder)
"""


@pytest.mark.parametrize("install", ["import sys; sys.path.append({src!r})", FINDER])
@pytest.mark.slow(but_first_case=True)
def test_a_child_process_of_the_old_side_imports_the_old_code(project, tmp_path, install):
    (tmp_path / "sitecustomize.py").write_text(install.format(src=str(project.path / "src")))
    (package := project.path / "src/library").mkdir(parents=True)
    (package / "__init__.py").write_text("from library.size import SIZE")
    (package / "size.py").write_text("SIZE = 1")
    project.write("""
        import subprocess
        def test_step(opprof):
            code = "import library; print(library.SIZE)"
            opprof(torch.ones, int(subprocess.check_output([sys.executable, "-c", code])))
    """)
    project.commit()
    (package / "size.py").write_text("SIZE = 100_000")
    result = project.run(PAIRED, WORK_ONLY, subprocess=True, PYTHONPATH=tmp_path).only
    assert (result["verdict"], result["metric"]) == ("regressed", "allocated_bytes")


def test_an_installed_copy_that_lacks_the_edit_is_not_compared_with_itself(project, tmp_path):
    for folder in ("src", tmp_path):
        project.write("def step(): spend(1000)", f"{folder}/library/__init__.py")
        project.write("", f"{folder}/library/other.py")
    project.write("import library\ndef test_step(opprof): opprof(library.step)")
    project.commit()
    project.write("def step(): spend(9000)", "src/library/__init__.py")
    run = project.run(PAIRED, subprocess=True, PYTHONPATH=tmp_path)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "installed copy of src/library/__init__.py" in run.only["reason"]


@pytest.mark.slow
def test_each_side_builds_its_extensions_and_keys_its_graphs_apart(project, tmp_path):
    project.pytester.makeconftest("import os; os.environ['TORCH_EXTENSIONS_DIR'] = 'builds'")
    project.write("""
        def test_step(opprof):
            names = "TORCH_EXTENSIONS_DIR", "TORCH_COMPILE_CACHE_KEY_TAG"
            print(*map(os.environ.get, names), file=open(os.environ["LOG"], "a"), sep="|")
            opprof(int)
    """)
    project.commit()
    for _ in range(2):
        project.run(PAIRED, WORK_ONLY, subprocess=True, LOG=tmp_path / "log")
    new, old, _, old_again = (one.split("|") for one in (tmp_path / "log").read_text().splitlines())
    assert not set(new) & set(old)
    assert old == old_again  # or it would be built in every run


def test_no_cache_may_serve_a_custom_operators_older_backward(project):
    project.write("""
        import torch._functorch.config as config
        def test_step(opprof):
            opprof(spend, 1000)
            assert not config.enable_autograd_cache
    """)
    run = project.update("--opprof-strict", runs=2)
    assert (run.ret, run.only["processes"]) == (0, 2)


def test_both_sides_of_a_pair_get_the_same_seeds(project, tmp_path):
    project.write("""
        import numpy, random
        def test_step(opprof):
            drawn = random.random(), numpy.random.rand(), torch.rand(1).item()
            if IN_REPLICA:
                print(os.environ["PYTHONHASHSEED"], *drawn, file=open(os.environ["LOG"], "a"))
            opprof(spend, 1000)
    """)
    project.commit()
    assert project.run(PAIRED, LOG=tmp_path / "log").only["compared_with"] == "ref"
    one, other = (tmp_path / "log").read_text().splitlines()
    assert one == other


def test_a_step_that_has_become_very_slow_takes_few_turns(project):
    source = "from random import uniform\n"
    source += "def test_step(opprof): opprof(lambda: spend({} * uniform(1, 1.3)))"
    project.write(source.format(1000))
    project.commit()
    project.write(source.format("(print(file=open('calls', 'a')) or 2e6)"))
    assert project.run(PAIRED).only["verdict"] == "regressed"
    assert len((project.path / "calls").read_text()) < 50


def test_one_start_that_fails_costs_no_verdict(project, tmp_path):
    source = """
        if IN_REPLICA and os.getcwd() != {cwd!r} and not os.path.exists({once!r}):
            open({once!r}, "w").close(), os._exit(3)
        def test_step(opprof): opprof(spend, {time_us})
    """
    places = {"cwd": str(project.path), "once": str(tmp_path / "once")}
    project.write(source.format(time_us=1000, **places))
    project.commit()
    project.write(source.format(time_us=2000, **places))
    assert project.run(PAIRED).only["verdict"] == "regressed"


def test_a_plugin_that_splits_the_tests_hides_none_from_the_old_side(project):
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write("\ndef pytest_collection_modifyitems(items): del items[0]")
    project.write("def test_plain(): pass", "test_a.py")
    project.write(STEP)
    project.commit()
    project.write(STEP.replace("1000", "2000"))
    assert project.run(PAIRED).only["verdict"] == "regressed"


def test_an_id_that_differs_between_processes_is_not_a_new_test(project):
    project.write("""
        @pytest.mark.parametrize("number", [os.getpid()])
        def test_step(opprof, number): opprof(spend, 1000)
    """)
    project.commit()
    run = project.run(PAIRED)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "its id must be the same in every process" in run.only["reason"]
