"""Joins the search to the repository and the terminal, and keeps its answers for resuming."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

from pytest_opprof.history.bisect.answers import Answers
from pytest_opprof.history.bisect.output import describe_answer, describe_question
from pytest_opprof.history.bisect.readings import Answer, Findings, Question
from pytest_opprof.history.bisect.search import bisect
from pytest_opprof.history.commits import read_graph, read_subject
from pytest_opprof.history.repository import BadInput, need_commit, need_repository
from pytest_opprof.model.units import plural
from pytest_opprof.oldcode.clone import Clone
from pytest_opprof.oldcode.git import git, recorded_parents
from pytest_opprof.replicas.pool import Pool
from pytest_opprof.report.files import write_whole


class Journal:
    """It lies in the user's cache folder, since the repository is never written to."""

    def __init__(self, top: Path, command: Iterable[str], copied: Iterable[str]) -> None:
        name = hashlib.sha256(ascii([str(top), *command, _digest(top, copied)]).encode())
        self.path = user_cache_path("opprof") / f"bisect-{name.hexdigest()[:16]}.json"
        self.answers: dict[str, Answer] = {}
        self._top = top
        with suppress(OSError, msgspec.DecodeError):  # then the search starts afresh
            self.answers = msgspec.json.decode(self.path.read_bytes(), type=dict[str, Answer])

    def find(self, question: Question) -> Answer | None:
        return self.answers.get(self._key(question))

    def keep(self, question: Question, answer: Answer) -> None:
        """Raises OSError, after it has kept the answer in memory."""
        self.answers[self._key(question)] = answer
        write_whole(self.path, [msgspec.json.encode(self.answers)])

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _key(self, question: Question) -> str:
        return msgspec.json.encode([question, _digest(self._top, question.todays)]).decode()


def _digest(top: Path, paths: Iterable[str]) -> str:
    """Of files that come from the work tree, and may be edited between two attempts."""
    digest = hashlib.sha256()
    for path in paths:
        for file in (top / path, *sorted((top / path).rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(os.fsencode(file) + file.read_bytes())
    return digest.hexdigest()[:16]


_OURS_TO_SET = ("--opprof-against", "--opprof-update", "--opprof-prune", "--opprof-stored-only")
# A commit that hangs is skipped. No later run has more tests than the first.
_LEAST_LIMIT_S = 300
_LIMIT_PER_LONGEST_RUN = 10


class Bisection:
    """Raises BadInput."""

    def __init__(
        self,
        refs: tuple[str, str],
        arguments: Sequence[str],
        copied: Sequence[Path],
        pool: Pool,
        say: Callable[[str], None],
    ) -> None:
        self._cwd = Path.cwd().resolve()
        self._top = top = need_repository(self._cwd)
        self._pool = pool
        self._clone = clone = Clone(top, lambda name: pool.folder, lambda text: say(f"{text}\n"))
        self._good, self._bad = good, bad = [need_commit(clone, ref) for ref in refs]
        while clone.merge_base(good, bad) == good and _is_cut_off(clone, good, bad):
            clone.deepen(bad)
        self._graph = read_graph(clone, good, bad)
        if len(self._graph.path(good, bad)) < 2:
            raise BadInput(_why_no_path(clone, refs, good, bad))
        if flag := next(
            (argument for argument in arguments if argument.startswith(_OURS_TO_SET)), None
        ):
            raise BadInput(f"bisect chooses both sides of each run itself; drop {flag}")
        self._arguments = arguments
        self._copied = [_below(top, path) for path in copied]
        command = [sys.executable, str(self._cwd), good, bad, *arguments]
        self._journal = Journal(top, command, self._copied)
        self._say = say
        self._followed: str | None = None
        self._runs_done = 0
        self.subject = functools.cache(functools.partial(read_subject, clone))

    def run(self) -> Findings:
        """After Ctrl-C the journal stays. Otherwise the same command will measure afresh."""
        commits = plural(len(self._graph.parents), "commit")
        self._say(f"{commits} from {self._good[:10]} to {self._bad[:10]}\n")
        if earlier := len(self._journal.answers):
            self._say(f"resuming after {plural(earlier, 'run')}, kept in {self._journal.path}\n")
        with closing(
            Answers(self._clone, self._cwd, self._arguments, self._copied, self._pool, self._say)
        ) as runs:
            try:
                findings = bisect(
                    self._graph, self._good, self._bad, functools.partial(self._ask, runs)
                )
            except BadInput:
                self._journal.discard()
                raise
        if not findings.regressed and git(self._top, "status", "--porcelain", "-uno"):
            findings.notes.append("your uncommitted changes were not measured")
        order = {commit: place for place, commit in enumerate(self._graph.parents)}
        findings.culprits.sort(key=lambda culprit: order[culprit.commit])
        self._journal.discard()
        return findings

    def _ask(self, runs: Answers, question: Question) -> Answer:
        self._runs_done += 1
        self._say(f"{self._runs_done:3}  {describe_question(question, self.subject)}: ")
        took = "earlier"
        if (answer := self._journal.find(question)) is None:
            longest_s = max((answer.took_s for answer in self._journal.answers.values()), default=0)
            limit_s = max(_LEAST_LIMIT_S, _LIMIT_PER_LONGEST_RUN * longest_s)
            answer = runs.answer(question, limit_s if longest_s else math.inf)
            took = f"{answer.took_s:.0f} s"
            try:
                self._journal.keep(question, answer)
            except OSError as error:
                took += f"; not kept for resuming: {error.strerror}"
        grown = (
            name for reading in answer.readings for name in reading.grown if name in reading.counts
        )
        self._followed = self._followed or next(grown, None)
        self._say(f"{describe_answer(question, answer, self._followed)} ({took})\n")
        return answer


def _is_cut_off(clone: Clone, good: str, bad: str) -> bool:
    """Whether a shallow clone lacks some of a branch that was merged between the two."""
    parents = read_graph(clone, good, bad).parents
    return any(recorded_parents(clone, commit) for commit in parents if not parents[commit])


def _why_no_path(clone: Clone, refs: tuple[str, str], good: str, bad: str) -> str:
    if good == bad:
        return f"{refs[0]} and {refs[1]} are the same commit. Give an older commit as GOOD"
    if read_graph(clone, bad, good).path(bad, good):
        return f"{refs[0]} is newer than {refs[1]}. Give the older, good commit first"
    return (
        f"{refs[0]} is not an ancestor of {refs[1]}. Start from the commit that they share: "
        f"`git merge-base {refs[0]} {refs[1]}`"
    )


def _below(top: Path, given: Path) -> str:
    path = Path(os.path.abspath(given)).resolve()
    if not path.exists() or path == top or not path.is_relative_to(top):
        raise BadInput(f"--copy={given} must be a file or folder inside the repository")
    return path.relative_to(top).as_posix()
