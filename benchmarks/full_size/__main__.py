"""Do fake tensors give a real step's figures, and is a step of Llama at 8B gated quickly?

python benchmarks/full_size [agreement] [8b]      # needs transformers
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_opprof.model.units import format_bytes, format_flops

HERE = Path(__file__).parent
FUSED = "out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)"
BY_HAND = """k, v = k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
    out = (q @ k.mT / 128**0.5).softmax(-1) @ v"""
EDITS = {
    "no checkpointing": ("model.gradient_checkpointing_enable()", "pass"),
    "float32 logits": ("model(tokens).logits", "model(tokens).logits.float()"),
    "attention by hand": (FUSED, BY_HAND),
}


def run(folder: Path, *args: str) -> tuple[list[dict], str]:
    command = [sys.executable, "-m", "pytest", "-q", "--opprof-json=results.json", *args]
    began_s = time.monotonic()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    cost = f"{time.monotonic() - began_s:.0f} s, {format_bytes(usage.ru_maxrss * 1024)}"
    results = json.loads((folder / "results.json").read_text())["results"]
    if not results or any(result["flops"] is None for result in results):
        sys.exit((folder / "log").read_text())
    return results, f"{cost}, status {os.waitstatus_to_exitcode(status)}"


def agreement(folder: Path) -> None:
    results, _ = run(folder, "agreement.py", "--opprof-work-only")
    by_id = {result["test"].partition("[")[2][:-1]: result for result in results}
    print("| Model | FLOPs | Peak, real | Peak, fake | Total, real | Total, fake | MemTracker |")
    for kind in dict.fromkeys(name.partition("-")[0] for name in by_id):
        real, fake = by_id[f"{kind}-real"], by_id[f"{kind}-fake"]
        cells = [kind, format_flops(real["flops"])]
        cells[1] += ", equal" if real["flops"] == fake["flops"] else f", NOT {fake['flops']}"
        for count in ("peak_bytes", "total_bytes"):
            change = fake[count] / real[count] - 1
            cells += [format_bytes(real[count]), f"{format_bytes(fake[count])} ({change:+.1%})"]
        tracked = folder / f"{kind}.json"
        cells.append(format_bytes(int(tracked.read_text())) if tracked.exists() else "raised")
        print("|", " | ".join(cells), "|")


def llama_8b(folder: Path) -> None:
    source = (file := folder / "llama_8b.py").read_text()
    for flag in ("--opprof-update", "--opprof"):
        (result,), cost = run(folder, file.name, flag)
        print(f"{flag}: {result['verdict']}, {cost}:", result["bytes_by_kind"], flush=True)
    for name, (old, new) in EDITS.items():
        file.write_text(source.replace(old, new))
        print(f"\n{name}: {run(folder, file.name, '--opprof')[1]}")
        print((folder / "log").read_text().partition("____\n")[2].partition("====")[0], flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(HERE, Path(scratch, "project")))
        (project / "pytest.ini").write_text("[pytest]\n")
        for part in sys.argv[1:] or ["agreement", "8b"]:
            {"agreement": agreement, "8b": llama_8b}[part](project)
