"""The files of a run: JSON, Markdown, exported traces and the report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import pytest

from pytest_opprof.judge.result import Result
from pytest_opprof.report.export import export_trace
from pytest_opprof.report.json import to_json
from pytest_opprof.report.markdown import to_markdown
from pytest_opprof.runner.config.settings import Settings
from pytest_opprof.runner.controller.spool import Spool
from pytest_opprof.store.names import safe_name


def check_destinations(settings: Settings) -> None:
    """Refuses now what would otherwise fail after all the measuring."""
    folders = {"baselines": settings.baselines if settings.update else None}
    folders["export"] = settings.export
    files = {"report": settings.report, "json": settings.json, "markdown": settings.markdown}
    for flag, path in {**folders, **files}.items():
        if path is not None and (why := _unwritable(path, is_folder=flag in folders)):
            raise pytest.UsageError(
                f"cannot write {path}: {why}. Choose another place with --opprof-{flag}=PATH"
            )


def writers(
    settings: Settings, results: list[Result], spool: Spool, facts: Mapping[str, str]
) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Each place to write, with what writes there, so that one failure does not stop the rest."""

    def export(folder: Path) -> None:
        for result in results:
            for number, (label, trace) in enumerate(spool.traces(result)):
                export_trace(folder, _export_name(result, label if number else ""), trace)

    def report(path: Path) -> None:
        from pytest_opprof.report.html import write_report

        write_report(path, results, spool.traces, facts)

    if settings.json is not None:
        yield settings.json, lambda path: _write(path, to_json(results))
    if settings.markdown is not None:
        yield settings.markdown, lambda path: _write(path, to_markdown(results).encode())
    if settings.export is not None:
        yield settings.export, export
    # With no results, only to replace an earlier report, which would pass for this run's.
    if results or settings.report.exists():
        yield settings.report, report


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _export_name(result: Result, side: str) -> str:
    # The test's name leads, since a long id is cut at the end.
    file, _, name = result.test.partition("::")
    return safe_name(" ".join(filter(None, (name, result.name, side, file))))


def _unwritable(path: Path, *, is_folder: bool) -> str | None:
    existing = next(one for one in (path, *path.parents) if os.path.exists(one))
    if existing == path and not is_folder:
        if path.is_dir():
            return "it is a folder"
    elif not existing.is_dir():
        return f"{existing} is a file, not a folder"
    return None if os.access(existing, os.W_OK) else f"no permission to write to {existing}"
