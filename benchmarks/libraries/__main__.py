"""Real slowdowns between releases of public libraries: do a failure's first lines name the cause?

python benchmarks/libraries FOLDER [CASE ...]     installs both releases of each into FOLDER
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

from cases import CASES, Case

HERE = Path(__file__).parent


def install(folder: Path, *requirements: str) -> Path:
    """Under this name, since the plugin takes any other folder for the user's own code."""
    target = folder / "site-packages"
    if requirements and not target.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={target}"]
        subprocess.run([*pip, *requirements], check=True)
    return target


def first_lines(folder: Path, name: str, case: Case) -> str:
    needs = install(folder / "needs", *case.needs.split())
    fast, slow = (install(folder / one, f"{case.package}=={one}") for one in (case.fast, case.slow))
    project = folder / "project"
    shutil.rmtree(project, ignore_errors=True)
    project.mkdir()
    shutil.copy(HERE / "suite.py", project / "test_suite.py")
    (project / "pytest.ini").write_text(f"[pytest]\nopprof_tolerance = {case.tolerance}\n")

    def pytest(release: Path, *flags: str) -> None:
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, (release, needs, HERE.parents[1]))),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        command = [sys.executable, "-m", "pytest", "-p", "opprof", f"test_suite.py::test_{name}"]
        with (project / "log").open("a") as log:
            subprocess.run([*command, *flags], cwd=project, env=os.environ | env, stdout=log)

    if case.paired:
        python = folder / "fast-python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{fast}:{needs}" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        pytest(slow, f"--opprof-against-python={python}", "--junitxml=junit.xml")
    else:
        pytest(fast, "--opprof-update")
        pytest(slow, "--opprof", "--junitxml=junit.xml")
    failure = ET.parse(project / "junit.xml").findtext(".//failure", "")
    return "\n".join(failure.splitlines()[:3])


def main() -> None:
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(CASES)
    caught = named = 0
    for name in names:
        lines = first_lines(folder / name, name, CASES[name])
        is_caught = lines.startswith("regressed")
        is_named = is_caught and any(word in lines for word in CASES[name].cause)
        caught, named = caught + is_caught, named + is_named
        print(f"\n{'named' if is_named else 'CAUGHT ONLY' if is_caught else 'MISSED'}: {name}")
        print(lines, flush=True)
    print(f"\nof {len(names)}, {caught} caught and {named} named")


if __name__ == "__main__":
    main()
