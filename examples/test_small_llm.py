"""What a model's team gates: phases, tokens, growth, loading, cold starts and memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from small_llm import WORDS, Model, Texts, generate, score
from torch.utils.data import DataLoader


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model()


@pytest.mark.perf(items=2 * 32)  # tokens
def test_training(opprof, model):
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(WORDS, (2, 32))
    for _ in opprof.steps():
        with opprof.region("forward"):
            loss = F.cross_entropy(model(tokens)[0].flatten(0, 1), tokens.flatten())
        with opprof.region("backward", tolerance=0.15):
            loss.backward()
        with opprof.region("optimizer"):
            optimizer.step()
            optimizer.zero_grad()


def test_generation(opprof, model):
    prompt = torch.randint(WORDS, (1, 32))
    tokens = opprof.stream(lambda: generate(model, prompt), items=24).result
    assert len(tokens) == 24


@torch.no_grad()
def test_a_token_costs_no_more_than_its_context(opprof, model):
    def make_step(n):
        _, cache = model(torch.randint(WORDS, (1, n)))
        token = torch.randint(WORDS, (1, 1))
        return lambda: model(token, cache)

    opprof.sweep(make_step, over=[16, 32, 64, 128], growth_at_most=1)


# Starting the workers takes as long as the system likes, so only the sustained rate is gated.
@pytest.mark.perf(tolerance={"time_us": None, "item_us": 0.3})
def test_loading(opprof):
    loader = DataLoader(Texts(), batch_size=4, num_workers=2)
    opprof.stream(lambda: iter(loader), items=24)


@pytest.mark.perf(tolerance={"first_call_us": 1.0})
def test_first_call(opprof, model):
    opprof(score, model, torch.randint(WORDS, (8, 32)))


@pytest.mark.perf(tolerance=0.25)
def test_import(opprof):
    """A library's command line should start without torch."""
    command = [sys.executable, "-c", "import small_llm_cli"]
    opprof(subprocess.run, command, check=True, cwd=Path(__file__).parent)


def test_batching_wins(opprof, model):
    texts = torch.randint(WORDS, (16, 8))
    opprof.speedup(
        lambda: score(model, texts),
        over=lambda: torch.cat([score(model, text[None]) for text in texts]),
        at_least=2,
    )


@pytest.mark.perf(budget_total_bytes=80e9)
def test_the_full_size_fits(opprof):
    with opprof.fake_tensors():
        model, tokens = Model(width=8192, layers=4), torch.randint(WORDS, (1, 8192))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in opprof.steps():
            model(tokens)[0].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
