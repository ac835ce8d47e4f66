"""Runs git so that it only reads the user's repository."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

# The user's settings would otherwise run hooks, write into .git, or leave files out.
_PLAIN = ("core.hooksPath=" + os.devnull, "core.fsmonitor=", "core.splitIndex=false")
_WHOLE = ("core.sparseCheckout=false", "index.sparse=false")
_READABLE = ("log.showSignature=false", "log.follow=false")
SUBMODULE_MODE = "160000"
HOW_TO_DEEPEN = (
    "Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'`, or give "
    "actions/checkout `fetch-depth: 0`"
)


class GitError(Exception):
    pass


def own_environment(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Without what a git hook passes down, which would lead any folder to its repository."""
    inherited = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    return {key: value for key, value in variables.items() if key not in inherited}


def git_bytes(
    cwd: Path, *args: str, index: Path | None = None, given: bytes | None = None
) -> bytes:
    settings = [part for setting in _PLAIN + _WHOLE + _READABLE for part in ("-c", setting)]
    env = own_environment()
    if index is not None:
        env["GIT_INDEX_FILE"] = str(index)
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *settings, *args]
    try:
        done = subprocess.run(command, cwd=cwd, env=env, input=given, capture_output=True)
    except OSError as error:
        raise GitError(f"git could not be run ({error.strerror})") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip())
    return done.stdout


def git(cwd: Path, *args: str, index: Path | None = None) -> str:
    return os.fsdecode(git_bytes(cwd, *args, index=index)).rstrip("\n")


def git_entries(cwd: Path, command: str, *args: str) -> list[str]:
    return git(cwd, command, "-z", *args).split("\0")[:-1]


def find_commit(repository: Path, ref: str) -> str | None:
    try:
        return git(repository, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        return None


def find_top(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel")).resolve()


def is_shallow(repository: Path) -> bool:
    return git(repository, "rev-parse", "--is-shallow-repository") == "true"


def how_to_fetch(repository: Path, ref: str, wanted: str = "commit") -> str:
    """Why `find_commit` found nothing, and the cure."""
    if is_shallow(repository):
        return f"this shallow clone does not have that commit. {HOW_TO_DEEPEN}"
    if find_commit(repository, f"origin/{ref}"):
        return f"no such {wanted}; did you mean origin/{ref}?"
    return f"no such {wanted}. Check the name, or run `git fetch` first"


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
