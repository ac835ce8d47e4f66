"""Finds or unpacks the other side's files. The user's work tree, index and stash are only read."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

# The user's settings would otherwise run hooks, write into .git, or leave files out.
_PLAIN = ("core.hooksPath=" + os.devnull, "core.fsmonitor=", "core.splitIndex=false")
_WHOLE = ("core.sparseCheckout=false", "index.sparse=false")
_GITLINK_MODE = "160000"


class GitError(Exception):
    pass


@dataclass(frozen=True)
class Against:
    """The other side: a folder or a commit, which stands for this side's `root`."""

    root: Path
    folder: Path | None = None
    commit: str | None = None


def resolve(target: str | None, rootdir: Path, cwd: Path) -> Against:
    try:
        top: Path | None = Path(_git(rootdir, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        top, no_repository = None, str(error)
    rootdir = rootdir.resolve()
    if target is None:
        return Against(top or rootdir, top or rootdir)
    folder = (cwd / os.path.expanduser(target)).resolve()
    commit = _commit(top, target) if top else None
    if folder.is_dir():
        if commit:
            raise pytest.UsageError(
                f"--opprof-against={target} is both a folder and a git ref; "
                f"write ./{target} or {target}^0"
            )
        whole_checkout = top is not None and (folder / rootdir.relative_to(top)).is_dir()
        return Against(top if top and whole_checkout else rootdir, folder)
    if top is None:
        raise pytest.UsageError(
            f"--opprof-against={target} is not a folder, and git cannot look it up: {no_repository}"
        )
    if commit is None:
        raise pytest.UsageError(f"--opprof-against={target}: {_how_to_fetch(top, target)}")
    return Against(top, commit=commit)


def unpack(repository: Path, commit: str, folder: Path) -> None:
    """Writes a commit's files through an index of its own. `git archive` would drop some."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder.with_name(f"{folder.name}.opprof-index")
    _git(repository, "read-tree", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder.as_posix()}/", index=index)
    entries = _git(repository, "ls-files", "--stage", "-z", index=index).split("\0")
    index.unlink()
    for entry in entries:
        if entry.startswith(_GITLINK_MODE):
            details, _, path = entry.partition("\t")
            if (repository / path / ".git").exists():
                unpack(repository / path, details.split()[1], folder / path)


def _commit(top: Path, ref: str) -> str | None:
    try:
        return _git(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        return None


def _how_to_fetch(top: Path, target: str) -> str:
    if _git(top, "rev-parse", "--is-shallow-repository") == "true":
        return (
            "this shallow clone does not have that commit. Run `git fetch --unshallow origin "
            "'+refs/heads/*:refs/remotes/origin/*'`, or give actions/checkout `fetch-depth: 0`"
        )
    if _commit(top, f"origin/{target}"):
        return f"no such folder or git ref; did you mean origin/{target}?"
    return "no such folder or git ref. Check the name, or run `git fetch` first"


def _git(cwd: Path, *args: str, index: Path | None = None) -> str:
    settings = [part for setting in _PLAIN + _WHOLE for part in ("-c", setting)]
    # A git hook that runs pytest passes these down, and they would override `cwd`.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    if index is not None:
        env["GIT_INDEX_FILE"] = str(index)
    try:
        done = subprocess.run(["git", *settings, *args], cwd=cwd, env=env, capture_output=True)
    except OSError as error:
        raise GitError(f"git could not be run ({error.strerror})") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip())
    return os.fsdecode(done.stdout).rstrip("\n")
