"""Builds a project in each shape that CI gives it. A planted +25% must fail, and a comment pass.

    python benchmarks/ci_shapes.py [SHAPE ...]

Every baseline is relabelled as another machine's, so only the old code can judge time.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = """\
import time
{imports}

def step():
    {call}
    time.sleep({sleep_s})
"""
TEST = "import model\n\n\ndef test_step(opprof):\n    opprof(model.step)\n"
EXTENSION = """\
#include <Python.h>
#include <unistd.h>
static PyObject* run(PyObject* self, PyObject* args) {{ usleep({time_us}); Py_RETURN_NONE; }}
static PyMethodDef methods[] = {{{{"run", run, METH_NOARGS, 0}}, {{0}}}};
static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "_kernel", 0, -1, methods}};
PyMODINIT_FUNC PyInit__kernel(void) {{ return PyModule_Create(&module); }}
"""
SETUP = """\
from setuptools import Extension, setup
setup(name="kernel", py_modules=[], ext_modules=[Extension("_kernel", ["kernel.c"])])
"""
BUILD = "python setup.py -q build_ext --inplace --force"
INLINE = """\
from torch.utils.cpp_extension import load_inline
source = open(__file__.replace("model.py", "kernel.c")).read()
_kernel = load_inline("_kernel", [source], no_implicit_headers=True)
"""
SLOWDOWN = 1.25


class Project:
    """The plain shape: a full clone of a Python project."""

    clone_options = ()
    flags = ()
    line = "model.py:"

    def __init__(self, folder):
        self.home, self.path = folder, folder / "origin"
        self.variables = {"TORCH_EXTENSIONS_DIR": str(folder / "extensions")}

    def shell(self, command, cwd=None):
        env = os.environ | self.variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
        for who in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{who}_NAME": "trial", f"GIT_{who}_EMAIL": "trial@example.invalid"}
        return subprocess.run(
            command, shell=True, cwd=cwd or self.path, env=env, capture_output=True, text=True
        )

    def must(self, command, cwd=None):
        if (done := self.shell(command, cwd)).returncode:
            raise RuntimeError(f"{command}\n{done.stdout}{done.stderr}")

    def write_code(self, factor):
        (self.path / "model.py").write_text(
            MODEL.format(imports="", call="pass", sleep_s=0.004 * factor)
        )

    def prepare(self, folder):
        """What the job does before pytest."""

    def record(self, label="laptop"):
        self.prepare(self.path)
        self.must("pytest -p opprof --opprof-update")
        (folder,) = (self.path / "baselines").glob("linux*")
        for file in folder.rglob("*.json"):
            text = re.sub(r'"cpu_model": "[^"]*"', f'"cpu_model": "{label}"', file.read_text())
            file.write_text(self.edit_baseline(text))
        folder.rename(folder.with_name(label))
        self.commit()

    def edit_baseline(self, text):
        return text

    def commit(self):
        self.must("git add -A && git commit -qm change --allow-empty")

    def begin(self):
        self.path.mkdir()
        self.must("git init -qb main && git config uploadpack.allowFilter true")
        (self.path / ".gitignore").write_text("__pycache__\nreports\nbuild\n*.so\n")
        (self.path / "pytest.ini").write_text("[pytest]\n")
        (self.path / "test_model.py").write_text(TEST)
        self.write_code(1)
        self.commit()
        self.record()

    def change(self, factor):
        self.write_code(factor)
        with (self.path / "model.py").open("a") as file:
            file.write(f"# a comment, at {time.time_ns()}\n")
        self.commit()

    def check(self, name):
        job = self.home / name
        options = " ".join(self.clone_options)
        self.must(
            f"git -c protocol.file.allow=always clone -q {options} {self.path.as_uri()} {job}"
        )
        self.prepare(job)
        flags = " ".join(self.flags)
        done = self.shell(f"pytest -p opprof --opprof --opprof-json=../{name}.json {flags}", job)
        (result,) = json.loads((self.home / f"{name}.json").read_text())["results"]
        return done, result


class Shallow(Project):
    clone_options = ("--depth=1",)


class MovedPackage(Project):
    def edit_baseline(self, text):
        return re.sub(r'"torch": "[^"]*"', '"torch": "2.0.0"', text)


class ShallowAndMoved(Shallow, MovedPackage):
    pass


class Extension(Shallow):
    flags = (f"--opprof-build='{BUILD}'",)
    imports = "import _kernel"

    def write_code(self, factor):
        (self.path / "setup.py").write_text(SETUP)
        (self.path / "kernel.c").write_text(EXTENSION.format(time_us=round(4000 * factor)))
        model = MODEL.format(imports=self.imports, call="_kernel.run()", sleep_s=0)
        (self.path / "model.py").write_text(model)

    def prepare(self, folder):
        self.must(BUILD, folder)


class LoadInline(Extension):
    flags = ()
    imports = INLINE

    def prepare(self, folder):
        pass


class Submodule(Project):
    clone_options = ("--depth=1", "--recurse-submodules", "--shallow-submodules")
    line = "kernels/core.py:"

    def write_code(self, factor):
        (library := self.home / "kernels").mkdir(exist_ok=True)
        (library / "core.py").write_text(MODEL.format(imports="", call="", sleep_s=0.004 * factor))
        self.must("git init -q && git add -A && git commit -qm change --allow-empty", library)
        there = (self.path / "kernels").exists()
        action = "update --remote" if there else f"add {library.as_uri()}"
        self.must(f"git -c protocol.file.allow=always submodule -q {action}")
        (self.path / "model.py").write_text("from kernels.core import step\n")


class RenamedTest(Shallow):
    def begin(self):
        super().begin()
        (self.path / "test_model.py").write_text(TEST.replace("test_step", "test_forward"))
        self.must(
            "mv test_step.json test_forward.json", self.path / "baselines/laptop/test_model.py"
        )
        self.commit()


class SecondMachine(Shallow):
    def begin(self):
        super().begin()
        self.change(1)
        self.record("desktop")


class RegressedBase(Shallow):
    """The base is at +50%. A comment passes, and a further +25% fails."""

    flags = ("--opprof-base=origin/main",)

    def begin(self):
        super().begin()
        super().change(1.5)
        self.must("git switch -qc topic")

    def change(self, factor):
        super().change(1.5 * factor)


SHAPES = {
    "depth 1": Shallow,
    "moved package": MovedPackage,
    "both": ShallowAndMoved,
    "C extension": Extension,
    "load_inline": LoadInline,
    "submodule": Submodule,
    "renamed test": RenamedTest,
    "second machine": SecondMachine,
    "regressed base": RegressedBase,
}


def main():
    print("| Shape | A comment | +25% | Line named |\n|---|---|---|---|")
    all_right = True
    for name in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            project = SHAPES[name](Path(folder).resolve())
            project.begin()
            project.change(1)
            comment, passed = project.check("comment")
            project.change(SLOWDOWN)
            planted, failed = project.check("planted")
        named = any(project.line in (culprit["source"] or "") for culprit in failed["culprits"][:1])
        cells = [
            f"{'fails' if done.returncode else 'passes'}, {result['change'] or 0:+.0%}"
            for done, result in ((comment, passed), (planted, failed))
        ]
        print(f"| {name} | {' | '.join(cells)} | {'yes' if named else 'no'} |", flush=True)
        compared = passed["compared_with"] == "source" and failed["verdict"] == "regressed"
        if (comment.returncode, planted.returncode, named, compared) != (0, 1, True, True):
            all_right = False
            print(comment.stdout, planted.stdout, file=sys.stderr)
    sys.exit(not all_right)


if __name__ == "__main__":
    main()
