"""Holds the import directions."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
from project import STEP

import pytest_opprof

ROOT = Path(pytest_opprof.__file__).parent
PARTS = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
GUARDED = PARTS | {"torch", "torch_npu", "pytest", "_pytest", "xdist"}
OPTIONAL = {"headroom", "torchrun", "pytest_benchmark", "history", "doctor", "commands"}
DATA = {"model", "traces"}
ANALYSIS = DATA | {"count", "lanes", "causes"}
ENTRY = {"options", "marker", "failing", "fixture", "measurement", "pytest", "_pytest"}
GATE = ANALYSIS | ENTRY | {"record", "judge", "baselines", "oldcode", "report", "replicas", "run"}
MAY_IMPORT = {
    "model": set(),
    "traces": set(),
    "record": DATA | {"torch", "torch_npu"},
    "count": DATA | {"lanes"},
    "lanes": DATA | {"count"},
    "causes": DATA | {"count"},
    "judge": ANALYSIS,
    "baselines": {"model"},
    "report": ANALYSIS | {"judge"},
    "oldcode": DATA | {"baselines", "causes", "options", "pytest"},
    "replicas": GATE,
    "run": GATE | {"headroom", "torchrun", "pytest_benchmark"},  # those only when asked for
    "options": {"marker", "pytest"},
    "marker": {"failing", "model", "record", "pytest"},
    "failing": {"pytest"},
    "measurement": {"model", "pytest"},
    "fixture": ENTRY | {"model", "record", "run"},
    "plugin": ENTRY | {"run", "pytest_benchmark"},
    "headroom": GATE | {"torch"},
    "torchrun": GATE | {"torch"},
    "pytest_benchmark": GATE,
    "history": GATE,
    "doctor": {"baselines", "model", "pytest", "torch"},  # the last two in the tests that it copies
    "commands": ANALYSIS
    | {"judge", "report", "headroom", "history", "oldcode", "doctor", "replicas"},
    "cli": {"commands"},
    "__init__": {"fixture", "measurement", "count", "record"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(PARTS))
def test_import_directions(part):
    for path in [*ROOT.glob(f"{part}.py"), *(ROOT / part).rglob("*.py")]:
        used = {name.removeprefix("pytest_opprof.").partition(".")[0] for name in imports(path)}
        assert used & GUARDED <= MAY_IMPORT[part] | {part}, path


def test_a_check_loads_no_optional_feature(project):
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write("\nimport atexit, sys; atexit.register(lambda: print(*sys.modules))")
    project.write(STEP)
    loaded = re.findall(r"pytest_opprof\.(\w+)", project.check(subprocess=True).text)
    assert ("judge" in loaded, OPTIONAL.intersection(loaded)) == (True, set())


def test_no_two_files_have_one_name():
    names = Counter(path.name for path in ROOT.rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]


def test_the_public_names():
    assert pytest_opprof.__all__ == ["Measurement", "Opprof", "fake_tensors", "register_flops"]
