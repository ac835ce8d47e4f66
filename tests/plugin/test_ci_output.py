"""Markdown for a pull request, and annotations for GitHub Actions."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from report_samples import regression

from pytest_opprof.report.markdown import to_markdown

SOURCE = """
    @pytest.mark.parametrize("label", ["a,b:c%"])
    def test_step(opprof, label):
        x = torch.ones(256, 256)

        def step():
            spend(1000)
            if setting("MORE", 0):
                x.clone()

        opprof(step)

    def test_other(opprof):
        opprof(spend, 1000)
"""


def test_markdown_and_the_annotation_on_the_culprits_line(project):
    project.write(SOURCE)
    project.update()
    assert "::error" not in project.check(MORE=1).text
    workspace = project.path.parent
    run = project.check(
        "--opprof-markdown=out/summary.md",
        MORE=1,
        GITHUB_ACTIONS="true",
        GITHUB_WORKSPACE=workspace,
    )
    (line,) = re.findall(r"(?m)^::error .*", run.text)
    title = "regressed%3A test_it.py%3A%3Atest_step[a%2Cb%3Ac%25]"
    assert line.startswith(f"::error file={project.path.name}/test_it.py,line=13,title={title}::")
    assert "%0Aaten::clone" in line
    text = (project.path / "out/summary.md").read_text()
    assert text.startswith("### opprof: 1 regressed, 1 unchanged\n")
    assert "| **regressed** | `test_it.py::test_step[a,b:c%]` |" in text
    assert "aten::clone [256, 256]   0 -> 1 call" in text


def test_users_text_stays_text_in_markdown():
    result = regression("t.py::test[a|`b`\n<img> @team]", notes=["```\n# heading"])
    text = to_markdown([result])
    assert "| `` t.py::test[a\\|`b`\\n<img> @team] `` |" in text
    assert "````text\n" in text
    assert "\n# heading" not in text


def test_markdown_fits_a_comment():
    text = to_markdown([regression(f"t.py::test_{n}") for n in range(2000)])
    assert len(text) < 65_536
    assert "more rows are in the report" in text


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflows_pass_actionlint():
    workflows = sorted((Path(__file__).parents[2] / "examples/workflows").glob("*.yml"))
    done = subprocess.run(["actionlint", *workflows], capture_output=True, text=True)
    assert (len(workflows), done.stdout, done.returncode) == (2, "", 0)
