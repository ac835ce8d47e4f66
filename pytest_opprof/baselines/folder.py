"""The baselines on disk, under names that are valid everywhere. Only the controller uses this."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec import Struct

from pytest_opprof.baselines.format import CorruptBaseline, NewerBaseline, decode, encode
from pytest_opprof.model.record import Record

_LONGEST = 60
_DEEPEST = 120
_PLAIN = re.compile(r"[a-z0-9_]([a-z0-9_.\[\]-]*[a-z0-9_\]])?")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """The text itself if it is plain, or else a readable stem and a hash.

    A capital is enough for a hash. Hashing only on an actual collision would rename one test's
    file when another test is added.
    """
    if len(text) <= _LONGEST and _PLAIN.fullmatch(text) and not _RESERVED_ON_WINDOWS.match(text):
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
    stem = re.sub(r"[^A-Za-z0-9_\[\]-]+", "_", text)[: _LONGEST - 11].strip("_-")
    return f"{stem or 'test'}-{digest}"


def baseline_path(test: str) -> PurePosixPath:
    """Where a test's baseline lies within a machine's folder."""
    file, _, name = test.partition("::")
    folders = file.split("/") if len(file) <= _DEEPEST else [file]
    return PurePosixPath(*map(safe_name, folders), f"{safe_name(name)}.json")


WORK_ONLY_FOLDER = "work-only"
_DIGEST = re.compile(rb'"code": *"([0-9a-f]+)"')
# An update accepts whatever the code does now, so no advice to run one comes without this.
RECORD_AGAIN = "run --opprof-update on code whose speed you accept, such as the main branch"


class Stored(Struct):
    """One test's file in one machine's folder."""

    records: list[Record] = []
    error: str | None = None  # why it cannot be read, naming the file
    replaceable: bool = True


class Store:
    def __init__(self, root: Path, shown_as: str) -> None:
        self._root = root
        self._shown_as = shown_as

    def load(self, test: str) -> dict[str, Stored]:
        """The test's baselines, by machine."""
        found = {machine: self._read(machine, test) for machine in self._machines()}
        return {machine: stored for machine, stored in found.items() if stored is not None}

    def save(self, machine: str, test: str, records: list[Record]) -> None:
        path = self.path(machine, test)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(encode(test, records))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def tests(self, but: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
        """The machine and test of every readable baseline."""
        known = set(map(baseline_path, but))
        for machine in self._machines():
            unwanted = {self._root / machine / path for path in known}
            for path in sorted(set((self._root / machine).rglob("*.json")) - unwanted):
                with suppress(OSError, CorruptBaseline, NewerBaseline):
                    test = decode(path.read_bytes()).test
                    if path == self.path(machine, test):
                        yield machine, test

    def delete(self, machine: str, test: str) -> None:
        relative = machine / baseline_path(test)
        (self._root / relative).unlink()
        with suppress(OSError):  # stops at the first folder that is not empty
            for folder in relative.parents[:-1]:
                (self._root / folder).rmdir()

    def path(self, machine: str, test: str) -> Path:
        return self._root / machine / baseline_path(test)

    def show(self, machine: str, test: str) -> str:
        return f"{self._shown_as}/{machine}/{baseline_path(test)}"

    def _machines(self) -> list[str]:
        try:
            return sorted(path.name for path in self._root.iterdir() if os.path.isdir(path))
        except OSError:
            return []

    def _read(self, machine: str, test: str) -> Stored | None:
        name = f"baseline {self.show(machine, test)}"
        try:
            return Stored(decode(self.path(machine, test).read_bytes()).measurements)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except CorruptBaseline as error:
            return Stored(error=f"{name} {error}; restore it, or {RECORD_AGAIN}")
        except NewerBaseline as error:
            return Stored(error=f"{name} {error}; upgrade pytest-opprof", replaceable=False)
        except OSError as error:
            return Stored(error=f"{name} cannot be read: {error.strerror}", replaceable=False)


def recorded_codes(root: Path) -> set[str]:
    """The digests in a folder of baselines, even in files that cannot be read as a whole."""
    files = (path for path in root.rglob("*.json") if path.is_file())
    return {code.decode() for path in files for code in _DIGEST.findall(path.read_bytes())}
