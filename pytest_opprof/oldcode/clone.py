"""The user's clone, completed from its remote. What it lacks is fetched into a cache of ours.

CI services clone shallowly, and often without most files. The cache is a bare repository that needs
nothing from the clone, so it can be kept for the next job. Git reads the two as one.
"""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import psutil

from pytest_opprof.oldcode.git import (
    HOW_TO_DEEPEN,
    NO_PROMPTS,
    GitError,
    find_commit,
    git,
    git_entries,
    is_shallow,
    own_environment,
    recorded_parents,
)

FETCHED = "opprof-git"
_FETCH_S = 180  # enough for a gigabyte at 50 Mbit/s
# Few round trips, and at most eight times the history that is needed. The last is git's "all".
_DEPTHS = (16, 128, 1024, 8192, 2**31 - 1)
_FOR_CONNECTING = re.compile(r"(http|url|credential|ssh)\..*|core\.(sshcommand|askpass|gitproxy)")
_OURS = "opprof"  # the remote's name within the cache


class Clone:
    def __init__(
        self, root: Path, cache: Callable[[str], Path | None], say: Callable[[str], None]
    ) -> None:
        self.root = root
        self._cache = cache
        self._say = say
        self._boundaries: dict[str, Path] = {}  # by the text that they were worked out from
        self._depths = iter(_DEPTHS)
        self._failure: GitError | None = None
        self._submodules: dict[str, Clone] = {}
        self._with_folders: set[str] = set()

    def variables(self) -> dict[str, str]:
        """They lead git to the fetched objects, and move the history's end to theirs."""
        if not (store := self._store) or not (store / "objects").is_dir():
            return {}
        objects = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(store / "objects")}
        return objects | {"GIT_SHALLOW_FILE": str(self._boundary_file(store, objects))}

    @cached_property
    def git_folder(self) -> Path:
        """The one that all worktrees share."""
        return (self.root / git(self.root, "rev-parse", "--git-common-dir")).resolve()

    @property
    def object_folders(self) -> list[Path]:
        fetched = self.variables().get("GIT_ALTERNATE_OBJECT_DIRECTORIES")
        return [self.git_folder / "objects", *([Path(fetched)] if fetched else [])]

    @property
    def shallow_file(self) -> Path:
        return Path(self.variables().get("GIT_SHALLOW_FILE") or self.git_folder / "shallow")

    @property
    def scratch(self) -> Path | None:
        """For what a filter such as git-lfs downloads."""
        return self._cache(FETCHED)

    def submodule(self, path: str, commit: str) -> Clone | None:
        """One that has this commit. None if it is not checked out. Raises GitError."""
        if not (self.root / path / ".git").exists():
            return None
        clone = self._submodules.setdefault(path, Clone(self.root / path, self._cache, self._say))
        try:
            clone.find(commit)
        except GitError as error:
            raise GitError(f"the submodule {path} lacks commit {commit[:10]}: {error}") from None
        return clone

    def find(self, ref: str) -> str:
        """The commit, fetched if need be. Raises GitError with the cause and the cure."""
        if commit := find_commit(self, ref):
            self.fetch_folders(commit)
            return commit
        name, way_back = re.split(r"(?=[~^]|$)", ref, maxsplit=1)
        if find_commit(self, f"origin/{ref}"):
            raise GitError(f"did you mean origin/{ref}?")
        start = find_commit(self, name) or self._fetch_ref(name)
        while not (commit := find_commit(self, start + way_back)):
            if not self.deepen(start):
                raise GitError("the history does not go back so far")
        return commit

    def merge_base(self, first: str, second: str) -> str | None:
        """Raises GitError."""
        while True:
            with suppress(GitError):
                return git(self, "merge-base", first, second)
            if not self.deepen(first, second):
                return None

    def deepen(self, *tips: str) -> bool:
        """Fetches more of their history, without files. False if it is whole. Raises GitError."""
        firsts = git(self, "rev-list", "--max-parents=0", *tips, "--").split()
        if not (ends := [commit for commit in firsts if recorded_parents(self, commit)]):
            return False
        if (depth := next(self._depths, None)) is None:
            raise GitError(
                f"the remote has no more of this shallow clone's history. {HOW_TO_DEEPEN}"
            )
        amount = "all earlier" if depth == _DEPTHS[-1] else f"up to {depth} earlier"
        wanted = [f"+{commit}:refs/fetched/{commit}" for commit in ends]
        self._fetch(f"the history of {amount} commits", wanted, f"--depth={depth}")
        return True

    def fetch_files(self, commit: str, blobs: Collection[str]) -> None:
        """Those that are missing, all at once. Raises GitError."""
        if not (self._is_partial or self.variables()):
            return
        listed = git(self, "rev-list", "--objects", "--no-walk", "--missing=print", commit, "--")
        if missing := sorted(set(re.findall(r"(?m)^\?(\w+)", listed)).intersection(blobs)):
            files = "1 file" if len(missing) == 1 else f"{len(missing)} files"
            self._fetch(f"{files} of commit {commit[:10]}", missing, negotiate=False)

    def fetch_folders(self, tip: str) -> None:
        """A treeless clone has its commits, and not the listings in them. Raises GitError."""
        if not self._is_treeless or tip in self._with_folders:
            return
        # Local commits have their listings, and the remote does not know them.
        local = git(self, "rev-list", "--boundary", tip, "--not", "--remotes", "--").split()
        tips = [line[1:] for line in local if line[0] == "-"] or [git(self, "rev-parse", tip)]
        if not (self._store and all((self._store / "refs/folders" / c).exists() for c in tips)):
            commits = git(self, "rev-list", "--count", *tips, "--")
            wanted = [f"+{commit}:refs/folders/{commit}" for commit in tips]
            self._fetch(f"the folders of {commits} commits", wanted, f"--depth={commits}")
        self._with_folders.add(tip)

    def _fetch_ref(self, name: str) -> str:
        remote, slash, branch = name.partition("/")
        source = branch if slash and remote in self._remotes else name
        if not re.fullmatch(r"\w[\w./+@=,-]*", source) or source == "HEAD":
            raise GitError("check the name")
        ours = f"refs/fetched/{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        from_remote = remote if source != name else None
        self._fetch(name, [f"+{source}:{ours}"], "--depth=1", remote=from_remote)
        assert self._store is not None
        return git(self._store, "--git-dir=.", "rev-parse", f"{ours}^{{commit}}")

    def _fetch(
        self,
        what: str,
        wanted: list[str],
        *options: str,
        remote: str | None = None,
        negotiate: bool = True,
    ) -> None:
        cure = HOW_TO_DEEPEN if is_shallow(self.root) else "Check the name, or run `git fetch`"
        if not (remote := remote or next(iter(self._remotes), None)):
            raise GitError(f"this clone has no remote to fetch it from. {cure}")
        if (store := self._store) is None:
            raise GitError(f"there is no cache to fetch it into. {cure}")
        if self._failure:  # or every test would wait for the same remote again
            raise self._failure
        self._say(f"fetching {what} from {remote}")
        command = ["git", f"--git-dir={store}", "fetch", "--quiet", "--no-tags", "--stdin"]
        command += ["--no-write-fetch-head", "--no-recurse-submodules", "--filter=blob:none"]
        try:
            with filelock.FileLock(f"{store}.lock"):
                if not (store / "objects").is_dir():
                    hashes = git(self.root, "rev-parse", "--show-object-format")
                    init = "init", "--quiet", "--bare", "--template=", f"--object-format={hashes}"
                    git(store.parent, *init, store.name)
                for stale in store.glob("*.lock"):  # of a fetch that was killed
                    stale.unlink()
                env = self._environment(remote, negotiate=negotiate)
                why = _run([*command, *options, _OURS], self.root, env, "\n".join(wanted))
        except OSError as error:
            why = str(error)
        if why:
            error_with_cure = GitError(f"fetching from {remote} failed ({why}). {cure}")
            if not re.search("couldn't find remote ref|not our ref", why):
                self._failure = error_with_cure
            raise error_with_cure

    def _environment(self, remote: str, *, negotiate: bool) -> dict[str, str]:
        """The clone's address and credentials, which are neither stored nor on a command line."""
        settings = [
            *self._connection(remote),
            (f"remote.{_OURS}.promisor", "true"),
            (f"remote.{_OURS}.partialclonefilter", "blob:none"),
            ("fetch.negotiationAlgorithm", "consecutive" if negotiate else "noop"),
            ("core.hooksPath", os.devnull),
            ("gc.auto", "0"),
            ("maintenance.auto", "false"),
        ]
        env = {**own_environment(), **NO_PROMPTS, "SSH_ASKPASS_REQUIRE": "never", "LC_ALL": "C"}
        for name in ("GIT_ASKPASS", "SSH_ASKPASS") if "VSCODE_GIT_ASKPASS_MAIN" in env else ():
            env.pop(name, None)  # it would open a dialog in the editor
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings, first):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return env | {"GIT_CONFIG_COUNT": str(first + len(settings))}

    def _connection(self, remote: str) -> Iterator[tuple[str, str]]:
        """actions/checkout leaves its token in the clone's own configuration."""
        entries = git_entries(self.root, "config", "--list", "--show-scope")
        for scope, entry in zip(entries[::2], entries[1::2], strict=True):
            key, _, value = entry.partition("\n")
            if key.removeprefix(f"remote.{remote}.") in ("url", "proxy", "uploadpack"):
                yield f"remote.{_OURS}.{key.rpartition('.')[2]}", value
            elif scope in ("local", "worktree") and _FOR_CONNECTING.fullmatch(key):
                yield key, value

    @cached_property
    def _remotes(self) -> list[str]:
        return sorted(git(self.root, "remote").split(), key=lambda name: name != "origin")

    @cached_property
    def _is_partial(self) -> bool:
        return any((self.git_folder / "objects/pack").glob("*.promisor"))

    @cached_property
    def _is_treeless(self) -> bool:
        return self._is_partial and "partialclonefilter=tree:" in git(self.root, "config", "--list")

    @cached_property
    def _store(self) -> Path | None:
        folder = self._cache(FETCHED)
        return folder and folder / hashlib.sha256(os.fsencode(self.root.name)).hexdigest()[:16]

    def _boundary_file(self, store: Path, objects: dict[str, str]) -> Path:
        """Lists the commits whose parents neither the clone nor the cache has."""
        files = (self.git_folder / "shallow", store / "shallow")
        listed = "".join(file.read_text() for file in files if file.exists())
        state = listed + str(sorted((store / "refs/fetched").glob("*")))
        if state not in self._boundaries:
            both = _Both(self.root, objects)
            ends = {
                commit
                for commit in listed.split()
                if not all(find_commit(both, parent) for parent in recorded_parents(both, commit))
            }
            text = "".join(f"{commit}\n" for commit in sorted(ends))
            file = store / f"shallow-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            if not file.exists():
                (draft := file.with_suffix(f".{os.getpid()}")).write_text(text)
                draft.replace(file)
            self._boundaries[state] = file
        return self._boundaries[state]


@dataclass
class _Both:
    """The clone and the cache, before it is known where their history ends."""

    root: Path
    objects: dict[str, str]

    def variables(self) -> dict[str, str]:
        return self.objects


def _run(command: list[str], cwd: Path, env: dict[str, str], given: str) -> str | None:
    """What went wrong, if anything. In a session of its own, ssh has no terminal to ask at."""
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes) as process:
        try:
            errors = process.communicate(f"{given}\n".encode(), timeout=_FETCH_S)[1]
        except subprocess.TimeoutExpired:
            return f"no answer within {_FETCH_S} s"
        finally:
            with suppress(psutil.Error):
                for running in (*process.children(recursive=True), process):
                    running.kill()
    if not process.returncode:
        return None
    lines = errors.decode(errors="replace").splitlines() or [f"status {process.returncode}"]
    line = next((line for line in lines if line.startswith(("fatal", "error"))), lines[-1])
    return re.sub(r"//[^/@\s]+@", "//", line.removeprefix("fatal: "))
