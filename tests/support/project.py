"""A user's project, driven through pytest."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from subprocess import check_output

import pytest

from pytest_opprof.model.units import format_us

SUPPORT = Path(__file__).parent

HEADER = """\
import os, sys, time
import pytest, torch
from fake_time import setting, spend
IN_REPLICA = sys.argv[0].endswith(os.path.join("replicas", "main.py"))
"""

STEP = """
def test_step(opprof):
    opprof(spend, 1000 * setting("SLOW"))
"""


def edit_environment(file, **fields):
    baseline = json.loads(file.read_bytes())
    baseline["measurements"][0]["environment"].update(fields)
    file.write_text(json.dumps(baseline))


def assert_figures_agree(result):
    """Held for every result of every test."""
    if result["change"] is None:
        return
    metric = result["metric"] if result["metric"] in ("wall_us", "mean_us") else ""
    metric = metric if result[f"baseline_{metric or 'us'}"] else ""  # a budget may be on the mean
    now_us, was_us = result[metric or "time_us"], result[f"baseline_{metric or 'us'}"]
    assert now_us / was_us - 1 == pytest.approx(result["change"], abs=1e-6)
    assert result["change_interval"][0] <= result["change"] <= result["change_interval"][1]
    if result["metric"] in ("time_us", "wall_us", "mean_us"):
        assert f"{format_us(now_us)}, " in result["reason"]


class Run:
    def __init__(self, outcome, results):
        self.outcome = outcome
        self.ret = outcome.ret
        self.results = results
        self.printed = outcome.stdout.str() + "\n" + outcome.stderr.str()
        self.text = re.sub(r"\n {6}(?=\S)", " ", self.printed)  # with each sentence on one line
        assert "INTERNALERROR" not in self.text
        for result in results:
            assert_figures_agree(result)

    @property
    def only(self):
        (result,) = self.results
        return result

    @property
    def verdicts(self):
        return {r["name"] or r["test"].partition("::")[2]: r["verdict"] for r in self.results}


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester = pytester
        self.path = pytester.path
        self._monkeypatch = monkeypatch
        shutil.copy(SUPPORT / "fake_time.py", self.path)
        pytester.makeconftest("from fake_time import pytest_collection_finish, pytest_configure")
        pytester.makeini("[pytest]")

    def write(self, source, name="test_it.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source), encoding="utf-8")

    def run(self, *args, runs=1, subprocess=False, **settings):
        """Keywords in capitals become environment variables, for `setting` to read."""
        output = self.path / "results.json"
        output.unlink(missing_ok=True)
        args = ("-p", "opprof", f"--opprof-json={output}", *args)
        args += (f"--opprof-runs={runs}",) if runs else ()
        if any(arg.startswith(("-n", "--tx")) for arg in args):
            args, subprocess = ("-p", "xdist", *args), True
        with self._monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(name, str(value))
            pytester = self.pytester
            outcome = (pytester.runpytest_subprocess if subprocess else pytester.runpytest)(*args)
        return Run(outcome, json.loads(output.read_bytes())["results"] if output.exists() else [])

    def update(self, *args, **keywords):
        return self.run("--opprof-update", *args, **keywords)

    def check(self, *args, **keywords):
        return self.run("--opprof", *args, **keywords)

    def git(self, *args, cwd=None):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, *map(str, args)]
        return check_output(command, cwd=cwd or self.path, text=True).strip()

    def commit(self, message="change"):
        """Commits everything, in a repository that the first call starts."""
        if not (self.path / ".git").exists():
            self.git("init", "-q", "-b", "main")
            (self.path / ".git/info/exclude").write_text("reports\nresults.json\nrunpytest-*\nstd*")
        self.git("add", "-A")
        self.git("commit", "-qm", message, "--allow-empty")
        return self.git("rev-parse", "HEAD")

    def move_baselines_to_another_cpu(self):
        (folder,) = (self.path / "baselines").iterdir()
        for file in folder.rglob("*.json"):
            edit_environment(file, cpu_model="Another CPU")
        folder.rename(folder.with_name("linux-another-cpu"))

    def baselines(self):
        root = self.path / "baselines"
        files = (path for path in sorted(root.rglob("*")) if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}

    def baseline_file(self, name="test_step.json"):
        (path,) = (self.path / "baselines").rglob(name)
        return path
