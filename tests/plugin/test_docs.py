"""The manual's examples run, and its reference is complete."""

import json
import re
from pathlib import Path

import pytest
from project import STEP
from trace_samples import kineto, save, swimlane

from pytest_opprof import Measurement, Opprof
from pytest_opprof.judge.result import WORST_FIRST
from pytest_opprof.marker import ARGUMENTS
from pytest_opprof.model.metrics import COUNTS, METRICS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(project, page):
    """Without timing, so that no machine is too slow for their budgets."""
    (project.path / "test_page.py").write_text("\n\n".join(blocks(page, "python")))
    save(project.path / "merged_swimlane.json", swimlane([(1, 0, 50, "add")]))
    run = project.update("--opprof-work-only", subprocess=True)
    assert run.ret == 0, run.text
    assert set(run.verdicts.values()) == {"new"}


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.name)
def test_configuration_examples_are_valid(project, page):
    project.write(STEP)
    for block in blocks(page, "toml"):
        (project.path / "pyproject.toml").write_text(block)
        assert project.check("-c", "pyproject.toml", "--strict-config").ret == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_reference_names_everything(project, summary):
    project.write(STEP)
    names = {*project.check().only, *summary(kineto()), *ARGUMENTS}
    names |= {name for kind in (Opprof, Measurement) for name in vars(kind) if name[0] != "_"}
    names |= set(re.findall(r"--opprof[a-z-]*[a-z]", project.run("--help").text))
    project.update()
    names |= set(json.loads(project.baseline_file().read_text())["measurements"][0])
    words = set(
        re.findall(
            r"[\w-]+", " ".join(re.findall(r"`(.*?)`", (ROOT / "docs/reference.md").read_text()))
        )
    )
    assert names - words == set()


def table_under(heading):
    """By each name in a row's first cell, the row's other cells."""
    section = (ROOT / "docs/reference.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]
    return {name: cells for first, *cells in rows for name in re.findall(r"`([\w-]+)", first)}


def test_the_references_tables_hold_what_the_code_has(project):
    flags = set(re.findall(r"(?m)^  (--opprof[a-z-]*)", project.run("--help").text))
    assert set(table_under("Flags")) == flags
    assert set(table_under("The `perf` marker")) == set(ARGUMENTS)
    assert set(table_under("Verdicts")) == set(WORST_FIRST)
    counts = table_under("Counts")
    assert set(counts) == set(COUNTS)
    for name, (_, limit) in counts.items():
        limit = counts["peak_bytes"][1] if "as `peak_bytes`" in limit else limit
        tolerance, least = METRICS[name].tolerance, METRICS[name].least_growth
        words = "never" if tolerance is None else f"{tolerance:.0%}" if tolerance else ""
        assert (words or ("64 KiB" if least else "any")) in limit, name
