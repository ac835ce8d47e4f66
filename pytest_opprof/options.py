"""Flags and configuration keys."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from packaging.utils import canonicalize_name

from pytest_opprof.marker import ARGUMENTS, InvalidArgument, check_arguments


class Summary(NamedTuple):
    help: str
    writer: str  # a function from the results, why they are incomplete, and their origin to bytes


#: The files that hold a run's results. Each has a flag and a key of its name.
SUMMARIES = {
    "json": Summary("write results as JSON", "pytest_opprof.report.json:to_json"),
    "markdown": Summary(
        "write results as Markdown, for a pull request or a job summary",
        "pytest_opprof.report.markdown:to_markdown_file",
    ),
}

_SWITCHES = {
    "update": "measure and store baselines; implies --opprof",
    "work_only": "count work and skip timing",
    "stored_only": "compare time with the stored samples, and never run the old code",
    "only": "keep only the tests with the perf marker or the opprof fixture",
    "strict": "fail on new, inconclusive and unmeasured too",
    "benchmarks": "measure pytest-benchmark's tests too, as they are written",
    "restore_packages": "install the baseline's versions of packages for its side of a pair",
    "headroom": "say how far each step is from the hardware's limit, and what to fix first",
    "prune": "delete baselines whose test is gone",
}
_VALUES = {
    "against": ("REF_OR_DIR", "paired run against another commit or checkout; implies --opprof"),
    "against_python": ("PATH", "the old code's interpreter; implies --opprof"),
    "base": ("REF", "the branch that this change will join (default: the pull request's, in CI)"),
    "build": ("COMMAND", "builds native code in place, in a checkout of the old code"),
    "runs": (
        "N",
        "processes per baseline, and the most for one verdict (default: 3; as needed)",
    ),
    "baselines": ("DIR", "where baselines are kept (default: baselines)"),
    "machine": ("NAME", "the baseline folder's name, instead of one derived from the hardware"),
    "report": ("PATH", "the HTML report (default: reports/opprof.html)"),
    **{name: ("PATH", summary.help) for name, summary in SUMMARIES.items()},
    "export": ("DIR", "write Chrome traces as files"),
    "replica_timeout": ("SECONDS", "how long to wait for another process (default: by the test)"),
}
#: A package's name and version, in the characters that PEP 508 and PEP 440 allow.
PIN = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)==([A-Za-z0-9][A-Za-z0-9.+!_-]*)")
# Their keys only say how to measure, so that they can stand in the configuration of every run.
_MEASURING_FLAGS = ("work_only", "stored_only", "benchmarks", "restore_packages", "headroom")
_INSTALLS = re.compile(r"\b(pip\S*|poetry|setup\.py|maturin)\s.*\b(install|develop)\b|\buv sync")
_DEFAULT_REPORT = "reports/opprof.html"
_NUMBERS: dict[str, Any] = {"runs": int, "replica_timeout": float}
_DEFAULT_KEYS = [name for name, a in ARGUMENTS.items() if a.ini_type and name != "runs"]


@dataclass(frozen=True)
class Settings:
    enabled: bool
    update: bool
    work_only: bool
    stored_only: bool
    only: bool
    strict: bool
    prune: bool
    headroom: bool
    benchmarks: bool
    restore_packages: bool
    against: str | None
    against_python: str | None
    against_packages: dict[str, str]  # versions by name
    base: str | None
    build: str | None
    runs: int | None
    baselines: Path
    machine: str | None
    report: Path
    summaries: dict[str, Path]  # those of SUMMARIES that are wanted
    export: Path | None
    replica_timeout_s: float | None
    shared_paths: list[Path]  # which the old side reaches through links
    defaults: dict[str, Any]  # for the marker's arguments
    update_flags: list[str]  # what an update must repeat to reach the same baselines

    @property
    def outputs(self) -> list[Path]:
        """Every file and folder that a run may write."""
        optional = [self.export] if self.export else []
        return [self.baselines, self.report, *self.summaries.values(), *optional]

    @property
    def paired(self) -> bool:
        return bool(self.against or self.against_python or self.against_packages)


def _flag(name: str) -> str:
    return "--opprof-" + name.replace("_", "-")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("opprof", "performance regression tests for PyTorch")
    measure = "measure, compare with the baselines and write the report"
    group.addoption("--opprof", action="store_true", dest="opprof_enabled", help=measure)
    parser.addini("opprof_enabled", measure, type="bool", default=None)
    for name, help in _SWITCHES.items():
        group.addoption(_flag(name), action="store_true", help=help)
        parser.addini(f"opprof_{name}", help, type="bool", default=None)
    for name, (metavar, help) in _VALUES.items():
        convert = _NUMBERS.get(name, str)
        group.addoption(_flag(name), metavar=metavar, type=convert, help=help)
        ini_type = "string" if convert is str else convert.__name__
        parser.addini(f"opprof_{name}", help, type=ini_type, default=None)  # type: ignore[arg-type]
    help = "paired run against this version of a package; may be repeated; implies --opprof"
    group.addoption(_flag("against_package"), action="append", metavar="NAME==VERSION", help=help)
    parser.addini("opprof_against_package", help, type="args", default=None)
    help = "large files and folders that old code reads in place, and could change"
    parser.addini("opprof_shared_paths", help, type="args", default=None)
    for name in _DEFAULT_KEYS:
        argument = ARGUMENTS[name]
        help = f"default for the perf marker: {argument.help}"
        parser.addini(f"opprof_{name}", help, type=argument.ini_type, default=None)


def read_settings(config: pytest.Config) -> Settings:
    def value(name: str) -> Any:
        given = config.getoption(f"opprof_{name}")
        found = _ini(config, name) if given is None or given is False else given
        if found == "" and given is not None:
            raise pytest.UsageError(f"{_flag(name)} needs a value")
        return None if found == "" else found

    def path(name: str) -> Path | None:
        if (text := value(name)) is None:
            return None
        from_flag = config.getoption(f"opprof_{name}") is not None
        return _absolute(config.invocation_params.dir if from_flag else config.rootpath, text)

    for name in _NUMBERS:
        if (number := value(name)) is not None and not number > 0:
            raise pytest.UsageError(f"{_flag(name)} (opprof_{name}) must be above 0, not {number}")
    machine = value("machine")
    if machine is not None and (machine.startswith(".") or any(c in machine for c in "/\\:\0")):
        raise pytest.UsageError(
            f"--opprof-machine (opprof_machine) must be a folder's name, not the path {machine!r}"
        )
    given = {name: config.getoption(f"opprof_{name}") for name in ("baselines", "machine")}
    flags = [name for name in _MEASURING_FLAGS if config.getoption(f"opprof_{name}")]
    packages = _versions(value("against_package") or ())
    paired = value("against") or value("against_python") or packages
    if packages and value("against_python"):
        raise pytest.UsageError(
            "--opprof-against-python has packages of its own; drop it or --opprof-against-package"
        )
    if value("stored_only") and "restore_packages" in flags:
        raise pytest.UsageError(
            "--opprof-stored-only runs no old code; drop it or --opprof-restore-packages"
        )
    for name in ("update", "stored_only", "restore_packages") if paired else ():
        if name in flags or (name == "update" and value(name)):
            raise pytest.UsageError(
                f"a paired run ignores stored baselines; drop {_flag(name)} or --opprof-against"
            )
    if problem := refuse_build_command(value("build")):
        raise pytest.UsageError(problem)
    implied = value("update") or flags or paired
    return Settings(
        enabled=bool(value("enabled") or implied),
        against=value("against"),
        against_python=value("against_python"),
        against_packages=packages,
        benchmarks=bool(value("benchmarks")),
        restore_packages=bool(value("restore_packages")),
        update=bool(value("update")),
        work_only=bool(value("work_only")),
        stored_only=bool(value("stored_only")),
        only=bool(value("only")),
        strict=bool(value("strict")),
        prune=bool(value("prune")),
        headroom=bool(value("headroom")),
        base=value("base") or base_on_github() or _base_on_gitlab(),
        build=value("build"),
        runs=value("runs"),
        baselines=path("baselines") or config.rootpath / "baselines",
        machine=machine,
        report=path("report") or config.rootpath / _DEFAULT_REPORT,
        summaries={name: file for name in SUMMARIES if (file := path(name))},
        export=path("export"),
        replica_timeout_s=value("replica_timeout"),
        shared_paths=[
            _absolute(config.rootpath.resolve(), text)
            for text in _ini(config, "shared_paths") or ()
        ],
        defaults=_marker_defaults(config),
        update_flags=[_flag(name) for name in flags if name not in ("restore_packages", "headroom")]
        + [f"{_flag(name)}={text}" for name, text in given.items() if text is not None],
    )


def base_on_github() -> str | None:
    return f"origin/{branch}" if (branch := os.environ.get("GITHUB_BASE_REF")) else None


def _base_on_gitlab() -> str | None:
    """The first is set in a pipeline for merged results, and the second in any for a request."""
    names = "CI_MERGE_REQUEST_TARGET_BRANCH_SHA", "CI_MERGE_REQUEST_DIFF_BASE_SHA"
    return next(filter(None, map(os.environ.get, names)), None)


def refuse_build_command(command: str | None) -> str | None:
    if command and _INSTALLS.search(command) and not re.search(r"--target|--prefix", command):
        return (
            f"--opprof-build (opprof_build) must not install, as `{command}` does: the old code "
            "would replace yours. Build in place, as with `python setup.py build_ext --inplace`"
        )
    return None


def _absolute(base: Path, text: str) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(text)))


def intended_result_files(config: pytest.Config) -> list[Path]:
    """Those that this command would have written, even if it cannot be read as a whole."""
    given = vars(config.known_args_namespace)

    def key(name: str) -> Any:
        with suppress(pytest.UsageError):
            return _ini(config, name)

    switches = ("enabled", "update", "against", "against_python", "against_package")
    measures = any(given.get(f"opprof_{name}") for name in (*switches, *_MEASURING_FLAGS))
    only_lists = ("collectonly", "help", "version", "markers")
    if not (measures or any(map(key, switches))) or any(map(given.get, only_lists)):
        return []
    files = []
    for name, default in (dict.fromkeys(SUMMARIES) | {"report": _DEFAULT_REPORT}).items():
        if text := given.get(f"opprof_{name}"):
            files.append(_absolute(config.invocation_params.dir, text))
        elif text := key(name) or default:
            files.append(_absolute(config.rootpath, text))
    return files


def show_path(config: pytest.Config, path: Path) -> str:
    here = config.invocation_params.dir
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def wants_benchmarks(config: pytest.Config) -> bool:
    """May be asked before the whole command line can be read."""
    flag = config.getoption("opprof_benchmarks", None) or getattr(
        config.known_args_namespace, "opprof_benchmarks", None
    )
    return bool(flag or _ini(config, "benchmarks"))


def _versions(pins: Iterable[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for pin in pins:
        if (found := PIN.fullmatch(pin.strip())) is None:
            raise pytest.UsageError(
                f"--opprof-against-package takes NAME==VERSION, as in kornia==0.6.2, not {pin!r}"
            )
        if versions.setdefault(name := canonicalize_name(found[1]), found[2]) != found[2]:
            raise pytest.UsageError(f"--opprof-against-package gives {name} twice; keep one")
    return versions


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"opprof_{name}")
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"opprof_{name} in {config.inipath}: {error}") from None


def _marker_defaults(config: pytest.Config) -> dict[str, Any]:
    defaults = {name: found for name in _DEFAULT_KEYS if (found := _ini(config, name)) is not None}
    if defaults.get("threads") == 0:  # configuration files have no None
        defaults["threads"] = None
    try:
        check_arguments(defaults)
    except InvalidArgument as error:
        raise pytest.UsageError(f"in {config.inipath}, among the opprof_ keys: {error}") from None
    return defaults
