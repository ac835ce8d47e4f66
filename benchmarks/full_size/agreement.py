"""Measures each kind of model on real and on fake tensors, and under torch's MemTracker."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from models import KINDS
from torch.distributed._tools.mem_tracker import MemTracker
from torch.nn.modules.module import register_module_forward_pre_hook


@pytest.mark.parametrize("fake", [False, True], ids=["real", "fake"])
@pytest.mark.parametrize("make", KINDS)
def test_model(opprof, make, fake):
    with opprof.fake_tensors() if fake else nullcontext():
        step, state = make()
        opprof(step)
        if not fake:
            tracker = MemTracker()
            tracker.track_external(*state)
            if make.__name__ == "decoding":  # it refuses a second pass through a module
                register_module_forward_pre_hook(
                    lambda m, _: tracker.reset_mod_stats() if m is state[0] else None
                )
            with tracker:
                step()
            (peak,) = tracker.get_tracker_snapshot("peak").values()
            Path(f"{make.__name__}.json").write_text(json.dumps(peak["Total"]))
