"""Starts pytest, its workers and its replicas as forks of a process that has imported torch.

That import is most of what a process costs, and the tests start hundreds.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import weakref

import jinja2

_PRELOADED = (
    *("torch", "torch._dynamo", "scipy.special", "jinja2", "pytest"),
    *(f"pytest_opprof.run.{name}" for name in ("registration", "session")),
    *(f"pytest_opprof.replicas.{name}" for name in ("serving", "replica_measurer")),
    "pytest_opprof.report.html",
)
_NUMBER = struct.Struct("i")


@contextlib.contextmanager
def server(address):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    with process:  # it ends when its input closes
        yield str(address)


def install(address, set_attribute=setattr):
    class Popen(subprocess.Popen):
        def __new__(cls, command, *args, **options):
            is_pytest = any(str(arg).endswith(("-mpytest", "main.py")) for arg in command[1:2])
            if command[0] == sys.executable and (is_pytest or "exec(eval(" in str(command[-1])):
                return _Forked(address, command, **options)
            return super().__new__(cls)

    set_attribute(subprocess, "Popen", Popen)


class _Forked:
    """The part of `subprocess.Popen` that pytester, execnet and a replica's parent use."""

    def __init__(self, address, command, *, stdin, stdout, stderr=None, cwd=None, env=None, **_):
        self.args, self.stdin, self.stdout, self.returncode = command, None, None, None
        theirs = []
        if stdin == subprocess.PIPE:
            stdin, self.stdin = map(os.fdopen, os.pipe(), ("rb", "wb"))
            theirs.append(stdin)
        if stdout == subprocess.PIPE:
            self.stdout, stdout = map(os.fdopen, os.pipe(), ("rb", "wb"))
            theirs.append(stdout)
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(address)
        streams = [stdin.fileno(), stdout.fileno(), stderr.fileno() if stderr else 2]
        socket.send_fds(self._link, [b" "], streams)
        request = [command[1:], cwd or os.getcwd(), dict(env or os.environ)]
        self._link.sendall(json.dumps(request, default=str).encode() + b"\n")
        self.pid = self._receive()
        for stream in theirs:
            stream.close()

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._link], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._link:
                self.returncode = self._receive()
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        return _NUMBER.unpack(self._link.recv(_NUMBER.size, socket.MSG_WAITALL))[0]


def many_frozen():
    """Stands in for gc.get_freeze_count, which goes through every frozen object."""
    return 1_000_000


def _serve(listener):
    for name in _PRELOADED:
        importlib.import_module(name)
    # Or each fork would unregister all of torch's operators as it ends.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    _compile_templates()
    gc.freeze()  # or each fork would copy all of torch's objects as it collects garbage
    gc.get_freeze_count = many_frozen
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as link:
            if not os.fork():
                install(listener.getsockname())
                listener.close()
                _supervise(link)


def compile_templates_once():
    """The report keeps its templates by home folder, and each test has its own."""
    compile_afresh, compiled = jinja2.Environment.compile, {}

    def compile_once(environment, source, *args):
        if source not in compiled:
            compiled[source] = compile_afresh(environment, source, *args)
        return compiled[source]

    jinja2.Environment.compile = compile_once


def _compile_templates():
    compile_templates_once()
    html = sys.modules["pytest_opprof.report.html"]
    templates = html.template_environment(html.HomeHider())
    for name in templates.list_templates(["j2"]):
        templates.get_template(name)


def _supervise(link):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(link, 1, 3)[1]
    request = json.loads(link.makefile().readline())
    if not (pid := os.fork()):
        os.setsid()
        link.sendall(_NUMBER.pack(os.getpid()))
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if not pid:
        os._exit(_run(*request))
    with contextlib.suppress(OSError):
        link.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    os._exit(0)


def _run(args, cwd, env):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv, sys.dont_write_bytecode = args, True
    try:
        if "-c" in args[:3] and args[0] != "-mpytest":
            exec(args[-1], {"__name__": "__main__"})
        elif args[0] == "-mpytest":
            runpy.run_module("pytest", run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(args[0], run_name="__main__")
    except SystemExit as end:
        return int(end.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    return 0


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
