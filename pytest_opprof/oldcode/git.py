"""Runs git so that it only reads the user's repository."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

# The user's settings would otherwise run hooks, write into .git, or leave files out.
_PLAIN = ("core.hooksPath=" + os.devnull, "core.fsmonitor=", "core.splitIndex=false")
_WHOLE = ("core.sparseCheckout=false", "index.sparse=false")
_READABLE = ("log.showSignature=false", "log.follow=false")
SUBMODULE_MODE = "160000"
HOW_TO_DEEPEN = (
    "Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, or give "
    "actions/checkout `fetch-depth: 0`"
)


NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}


class GitError(Exception):
    pass


def own_environment(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Without what a git hook passes down, which would lead any folder to its repository."""
    inherited = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    return {key: value for key, value in variables.items() if key not in inherited}


class Extended(Protocol):
    """A repository whose objects are partly elsewhere. `clone.py` has it."""

    root: Path

    def variables(self) -> dict[str, str]: ...


Place = Path | Extended


def git_bytes(
    place: Place,
    *args: str,
    index: Path | None = None,
    given: bytes | None = None,
    variables: Mapping[str, str] = {},
) -> bytes:
    settings = [part for setting in _PLAIN + _WHOLE + _READABLE for part in ("-c", setting)]
    cwd, own = (place, {}) if isinstance(place, Path) else (place.root, place.variables())
    # With any protocol allowed, a partial clone would fetch into the user's repository.
    env = {**own_environment(), **NO_PROMPTS, "GIT_ALLOW_PROTOCOL": "", **own, **variables}
    if index is not None:
        env["GIT_INDEX_FILE"] = str(index)
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *settings, *args]
    try:
        done = subprocess.run(command, cwd=cwd, env=env, input=given, capture_output=True)
    except OSError as error:
        raise GitError(f"git could not be run ({error.strerror}); install it") from None
    if done.returncode:
        raise GitError(" ".join(done.stderr.decode(errors="replace").split()))
    return done.stdout


def git(place: Place, *args: str, index: Path | None = None) -> str:
    return os.fsdecode(git_bytes(place, *args, index=index)).rstrip("\n")


def git_entries(place: Place, command: str, *args: str, index: Path | None = None) -> list[str]:
    return git(place, command, "-z", *args, index=index).split("\0")[:-1]


def find_commit(place: Place, ref: str) -> str | None:
    lookup = "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
    try:
        return git(place, *lookup)
    except GitError:
        return None


def recorded_parents(place: Place, commit: str) -> list[str]:
    """By the commit's own text, which names parents that a shallow clone lacks."""
    header = git(place, "cat-file", "commit", commit).partition("\n\n")[0]
    return re.findall(r"(?m)^parent (\w+)$", header)


def find_top(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel")).resolve()


def is_shallow(repository: Path) -> bool:
    return git(repository, "rev-parse", "--is-shallow-repository") == "true"


# CI services check a commit out without its branch: GitHub's pull request and push, then GitLab.
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")


def describe_origin(folder: Path) -> dict[str, str]:
    """`date`, and in a repository `commit`, `commit_date` and `branch`."""
    origin = {"date": _in_utc(datetime.now(UTC))}
    with suppress(GitError):
        commit, date = git(folder, "log", "-1", "--format=%H %cI").split()
        origin |= {"commit": commit, "commit_date": _in_utc(datetime.fromisoformat(date))}
        names = (git(folder, "branch", "--show-current"), *map(os.environ.get, _BRANCH_VARIABLES))
        if branch := next(filter(None, names), None):
            origin["branch"] = branch.encode(errors="replace").decode()
    return origin


def origin_facts(origin: dict[str, str]) -> dict[str, str]:
    """For the head of a report."""
    facts = {
        "commit": origin.get("commit", "")[:10],
        "branch": origin.get("branch", ""),
        "date": f"{datetime.fromisoformat(origin['date']):%Y-%m-%d %H:%M} UTC",
    }
    return {name: value for name, value in facts.items() if value}


def _in_utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
