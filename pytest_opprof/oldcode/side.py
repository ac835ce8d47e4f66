"""One version of the code that tests can run on: a baseline's, another commit's, or today's."""

from __future__ import annotations

from msgspec import Struct


class Side(Struct, frozen=True, kw_only=True):
    """With no commit, snapshot or folder, its files are the work tree's."""

    commit: str | None = None
    snapshot: str | None = None  # the digest of uncommitted code that pytest's cache holds
    folder: str | None = None  # a checkout of the user's own, which runs in place
    stands_for: str | None = None  # the folder of this side that it replaces, if not the project
    todays: tuple[str, ...] = ()  # files and folders that are taken from the work tree
    test_files: tuple[str, ...] = ()  # to collect besides today's, for a test that has moved
    packages: tuple[tuple[str, str], ...] = ()  # those with other versions than are installed
    python: str | None = None
