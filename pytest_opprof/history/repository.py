"""What the commands that read a repository need from it, found without running pytest."""

from __future__ import annotations

import argparse
import configparser
import os
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import GitError, find_top


class BadInput(Exception):
    """The message names the cause and the next step."""


def need_repository(folder: Path) -> Path:
    try:
        return find_top(folder)
    except GitError as error:
        raise BadInput(f"run this inside the project's git repository ({error})") from None


def need_commit(clone: Clone, ref: str) -> str:
    try:
        return clone.find(ref)
    except GitError as error:
        raise BadInput(f"{ref}: no such commit here; {error}") from None


# In pytest's order, each with the sections that make it pytest's configuration.
_FILES = {
    "pytest.toml": ["pytest"],
    ".pytest.toml": ["pytest"],
    "pytest.ini": ["pytest"],
    ".pytest.ini": ["pytest"],
    "pyproject.toml": ["tool.pytest.ini_options", "tool.pytest"],
    "tox.ini": ["pytest"],
    "setup.cfg": ["tool:pytest"],
}


def find_baselines_folder(top: Path, cwd: Path, given: Path | None) -> str:
    """Its path below the top of the repository."""
    folder = (cwd / given if given else _configured(top, cwd)).resolve()
    if not folder.is_relative_to(top):
        raise BadInput(f"the baselines, {folder}, are outside the repository and have no history")
    return folder.relative_to(top).as_posix()


def find_shared_paths(top: Path, cwd: Path) -> list[Path]:
    rootdir, keys = _configuration(top, cwd) or (top, {})
    given = keys.get("opprof_shared_paths", [])
    texts = shlex.split(given) if isinstance(given, str) else given
    return [Path(os.path.abspath(rootdir / os.path.expanduser(text))) for text in texts]


def find_build_command(top: Path, cwd: Path, arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--opprof-build", nargs="?")
    _, keys = _configuration(top, cwd) or (top, {})
    command = parser.parse_known_args(arguments)[0].opprof_build or keys.get("opprof_build")
    return str(command) if command else None


def _configured(top: Path, cwd: Path) -> Path:
    if found := _configuration(top, cwd):
        rootdir, keys = found
        return rootdir / os.path.expanduser(str(keys.get("opprof_baselines") or "baselines"))
    return (
        next((path for path in _up_to(top, cwd) if (path / "baselines").is_dir()), top)
        / "baselines"
    )


def _up_to(top: Path, cwd: Path) -> list[Path]:
    return [folder for folder in (cwd, *cwd.parents) if folder.is_relative_to(top)]


def _configuration(top: Path, cwd: Path) -> tuple[Path, Mapping[str, Any]] | None:
    """The rootdir, and pytest's keys."""
    for file in (folder / name for folder in _up_to(top, cwd) for name in _FILES):
        if file.is_file() and (keys := _read_keys(file)) is not None:
            return file.parent, keys
    return None


def _read_keys(file: Path) -> Mapping[str, Any] | None:
    """None if the file is not for pytest."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        for name in _FILES[file.name]:
            if file.suffix == ".toml":
                table = tomllib.loads(text)
                for part in name.split("."):
                    table = table.get(part, {})
                if table:
                    return table
            else:
                parser = configparser.RawConfigParser(strict=False)
                parser.read_string(text)
                if parser.has_section(name):
                    return parser[name]
    except (ValueError, configparser.Error) as error:
        raise BadInput(f"{file} cannot be read ({error}); repair it") from None
    return {} if file.stem.endswith("pytest") else None
