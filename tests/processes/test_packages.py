"""Other versions of a package on the old side. pip installs them from a folder of wheels."""

import sys
import zipfile

import pytest

SOURCES = {
    "1.0": "from fake_time import spend\ndef blur(): spend(1000)",
    "2.0": "from fake_time import spend\ndef blur(): spend(3000)",
    "0.1": "import a_dependency",
}


def files_of(version):
    files = {
        "blurring/__init__.py": SOURCES[version],
        f"blurring-{version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: blurring\nVersion: {version}\n"
        ),
        f"blurring-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    }
    return files | {f"blurring-{version}.dist-info/RECORD": "".join(f"{f},,\n" for f in files)}


@pytest.fixture
def install(project, tmp_path_factory, monkeypatch):
    """Gives the project's own environment that version."""
    wheels = tmp_path_factory.mktemp("wheels")
    for version in SOURCES:
        with zipfile.ZipFile(wheels / f"blurring-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files_of(version).items():
                wheel.writestr(name, text)
    (wheels / "constraints.txt").write_text("blurring==2.0")  # as in NVIDIA's images
    monkeypatch.setenv("PIP_CONSTRAINT", str(wheels / "constraints.txt"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    project.write("import blurring\ndef test_blur(opprof): opprof(blurring.blur)")

    def install(version):
        folder = tmp_path_factory.mktemp("environment") / "site-packages"
        with zipfile.ZipFile(wheels / f"blurring-{version}-py3-none-any.whl") as wheel:
            wheel.extractall(folder)
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("blurring", None)

    yield install
    sys.modules.pop("blurring", None)


@pytest.mark.slow
def test_an_upgrade_is_judged_against_the_old_version(project, install):
    install("1.0")
    project.update()
    install("2.0")
    run = project.check()
    assert (run.only["verdict"], run.only["compared_with"]) == ("regressed", "samples")
    assert "pytest --opprof-restore-packages test_it.py::test_blur" in run.text
    assert not list(project.path.rglob("opprof-packages"))

    restored = project.run("--opprof-restore-packages", runs=2).only
    assert (restored["verdict"], restored["compared_with"]) == ("regressed", "source")
    assert restored["change"] == pytest.approx(2, abs=0.05)

    # It is in the cache by now, and needs no index.
    run = project.run("--opprof-against-package=blurring==1.0", PIP_FIND_LINKS="")
    assert (run.only["verdict"], run.only["compared_with"]) == ("regressed", "ref")
    assert "blurring 1.0 -> 2.0" in run.text
    assert "differ in nothing" not in run.text


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ("blurring==9", "blurring==9 could not be installed: ERROR: No matching distribution"),
        ("blurring==0.1", "cannot be imported here: ModuleNotFoundError: No module named 'a_dep"),
        ("blurring>=1", "takes NAME==VERSION"),
        ("--target==1", "takes NAME==VERSION"),
    ],
)
def test_a_version_that_cannot_be_had_is_refused(project, install, pin, message):
    run = project.run(f"--opprof-against-package={pin}")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert message in run.text


def test_a_baselines_version_that_cannot_be_had_fails_the_test(project, install):
    install("1.0")
    project.update()
    install("2.0")
    run = project.run("--opprof-restore-packages", runs=2, PIP_FIND_LINKS=project.path)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "the baseline's blurring==1.0 could not be installed" in run.only["reason"]


def test_a_package_that_this_side_lacks_gets_a_warning(project, install):
    project.write("def test_step(opprof): opprof(spend, 10)")
    run = project.run("--opprof-against-package=blurring==1.0", "--opprof-work-only")
    assert "WARNING: this side has no module blurring" in run.text


@pytest.mark.parametrize(
    "side", ["against=HEAD", f"against-python={sys.executable}"], ids=["commit", "python"]
)
def test_sides_that_differ_in_nothing_get_a_warning(project, side):
    project.write("def test_step(opprof): opprof(spend, 10)")
    project.commit()
    run = project.run(f"--opprof-{side}", "--opprof-work-only")
    assert "WARNING: the two sides differ in nothing" in run.text
