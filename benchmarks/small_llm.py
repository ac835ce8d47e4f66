"""Plants six faults in the small model of examples/, and checks that each fails and is named.

python benchmarks/small_llm.py [--unchanged-runs=20] [--no-faults]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
SPIN = """
def spin(seconds):
    import time
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass

def slower(function):
    import time
    began = time.thread_time()
    function()
    spin(0.3 * (time.thread_time() - began))
"""
MASK = """mask = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool).tril()[-q.shape[2] :]
        mixed = F.scaled_dot_product_attention(q, k, v, mask)"""
FUSED = "mixed = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)"
# Each fault's test, file, edit, and what the first three lines of its failure must hold.
FAULTS = {
    "backward +30%": (
        *("test_training", "test_small_llm.py", "            loss.backward()"),
        "            slower(loss.backward)",
        "region backward",
    ),
    "first token twice as late": (
        *("test_generation", "small_llm.py", "    logits, cache = model(prompt)\n"),
        "    model(prompt)\n    logits, cache = model(prompt)\n",
        "first item",
    ),
    "quadratic mask": ("test_a_token", "small_llm.py", FUSED, MASK, "now quadratically: aten::"),
    "slow dataset": ("test_loading", "small_llm.py", "* 400", "* 800", "Texts.__getitem__"),
    "200 ms more to import": (
        *("test_import", "small_llm_cli.py", "import argparse"),
        "import argparse\nimport telemetry",
        "`import telemetry`",
    ),
    "wrong faster function": (
        *("test_batching", "small_llm.py", ".softmax(-1).amax"),
        ".softmax(0).amax",
        "does not return what over= returns",
    ),
}


def run(folder: Path, *args: str) -> tuple[int, list[dict], str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--opprof-json=results.json"]
    done = subprocess.run([*command, *args], cwd=folder, capture_output=True, text=True)
    results = json.loads((folder / "results.json").read_text())["results"]
    return done.returncode, results, done.stdout


def plant(folder: Path) -> None:
    for name, (test, file, old, new, expected) in FAULTS.items():
        source = (folder / file).read_text()
        assert old in source, name
        (folder / file).write_text(source.replace(old, new) + SPIN)
        status, _, output = run(folder, "--opprof", "-k", test)
        (folder / file).write_text(source)
        lines = output.partition("__\n")[2].partition("\n====")[0].splitlines()
        lines = [line for line in lines if line.startswith("E ")] or lines
        right = status == 1 and expected in " ".join(lines[:3])
        print(f"{'named' if right else 'MISSED'}: {name}", *lines[:14], "", sep="\n  ", flush=True)


def main(unchanged_runs: int, *, faults: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for file in EXAMPLES.glob("*small_llm*.py"):
            shutil.copy(file, folder)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "telemetry.py").write_text(SPIN + "spin(0.2)\n")
        status, results, output = run(folder, "--opprof-update")
        print(output, flush=True)
        assert status == 0
        if faults:
            plant(folder)
        verdicts, alarms, began_s = Counter(), 0, time.monotonic()
        for number in range(unchanged_runs):
            with (folder / "small_llm.py").open("a") as file:
                file.write(f"# comment {number}\n")
            status, results, output = run(folder, "--opprof")
            verdicts.update(result["verdict"] for result in results)
            alarms += bool(status)
            if status or any(result["verdict"] != "unchanged" for result in results):
                print(output, flush=True)
        each_s = (time.monotonic() - began_s) / max(unchanged_runs, 1)
        print(f"{alarms} alarms in {unchanged_runs} runs of {each_s:.0f} s: {dict(verdicts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged-runs", type=int, default=20)
    parser.add_argument("--no-faults", action="store_true")
    args = parser.parse_args()
    main(args.unchanged_runs, faults=not args.no_faults)
