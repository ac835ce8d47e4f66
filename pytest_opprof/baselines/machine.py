"""Which machine this is, by what decides its speed: never its name or its clock of the moment."""

from __future__ import annotations

import functools
import platform
import re
import subprocess
import sys
from pathlib import Path

from pytest_opprof.model.record import Environment


def describe_environment(device_model: str, torch_version: str) -> Environment:
    return Environment(
        os=platform.system(),
        architecture=platform.machine(),
        cpu_model=_cpu_model(),
        device_model=device_model,
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        torch=torch_version,
    )


def machine_key(environment: Environment) -> str:
    e = environment
    return _slug(e.os, e.architecture, e.cpu_model, e.device_model, f"py{e.python}")


def is_folder_of(folder: str, environment: Environment) -> bool:
    """Whether it is this host's, with any accelerator: format 1 kept a whole test in one folder."""
    e = environment
    return folder.startswith(_slug(e.os, e.architecture, e.cpu_model)) and folder.endswith(
        _slug(f"py{e.python}")
    )


def _slug(*parts: str) -> str:
    return "-".join(re.findall(r"[a-z0-9_.]+", " ".join(parts).lower()))


def parse_cpuinfo(text: str) -> str:
    fields: dict[str, str] = {}
    for line in text.splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(key.strip().lower(), value.strip())
    if name := fields.get("model name") or fields.get("cpu"):
        # Hypervisors give whole generations one name, such as "AMD EPYC".
        if "cpu family" in fields and "model" in fields:
            name += f" {fields['cpu family']}.{fields['model']}"
        return _tidy(name)
    return " ".join(filter(None, (fields.get("cpu implementer"), fields.get("cpu part"))))


def _tidy(name: str) -> str:
    noise = r"\((R|TM)\)|@?\s*[\d.]+\s*[GM]Hz|\b(CPU|Processor|\d+-Core)\b"
    return " ".join(re.sub(noise, " ", name, flags=re.IGNORECASE).split())


@functools.cache
def _cpu_model() -> str:
    try:
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return _tidy(subprocess.check_output(command, text=True))
        return parse_cpuinfo(Path("/proc/cpuinfo").read_text(errors="replace"))
    except (OSError, subprocess.CalledProcessError):
        return _tidy(platform.processor())
