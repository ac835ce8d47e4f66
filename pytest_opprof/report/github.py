"""GitHub Actions workflow commands, which put a failure on the culprit's line."""

from __future__ import annotations

from pathlib import Path

from pytest_opprof.judge.result import Result
from pytest_opprof.report.message import explanation

_IN_MESSAGE = "%\r\n"
_IN_PROPERTY = _IN_MESSAGE + ":,"


def annotation(result: Result, test_line: int | None, root: Path, workspace: Path) -> str:
    """Sources are relative to `root`, and GitHub wants them relative to `workspace`."""
    places = [one.new.source.rpartition(":")[::2] for one in result.culprits[:3] if one.new]
    places.append((result.test.partition("::")[0], str(test_line or 1)))
    properties = {"title": f"{result.verdict}: {result.label}"}
    for file, line in places:
        if file and (path := root / file).is_file() and path.is_relative_to(workspace):
            properties = {
                "file": path.relative_to(workspace).as_posix(),
                "line": line,
                **properties,
            }
            break
    listed = ",".join(f"{key}={_escape(value, _IN_PROPERTY)}" for key, value in properties.items())
    message = "\n".join(explanation(result))
    return f"::error {listed}::" + _escape(message, _IN_MESSAGE)


def _escape(text: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in text)
