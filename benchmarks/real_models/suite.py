"""MiniLM and distilgpt2, with ten regressions and two good changes that PLANTED switches on."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

PLANTED = False  # the driver edits this in its copy
KEPT = []


def minilm(**options):
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **options).eval()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def ids():
    return torch.arange(1000, 1256).view(2, 128)


@pytest.fixture(scope="module")
def generate():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.arange(1000, 1032).view(1, 32)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    return lambda use_cache: model.generate(prompt, use_cache=use_cache, **options)


def test_eager_attention(opprof, ids):
    opprof(minilm(attn_implementation="eager" if PLANTED else "sdpa"), ids)


def test_no_cache(opprof, generate):
    opprof(generate, use_cache=not PLANTED)


def test_contiguous(opprof, ids):
    def stray_copy(module, inputs, output):
        return output.transpose(1, 2).contiguous().transpose(1, 2)

    model = minilm()
    for layer in model.encoder.layer if PLANTED else ():
        layer.intermediate.register_forward_hook(stray_copy)
    opprof(model, ids)


def test_double(opprof, ids):
    opprof(minilm().double() if PLANTED else minilm(), ids)


def test_missing_no_grad(opprof, ids):
    with torch.set_grad_enabled(PLANTED):
        opprof(minilm(), ids)


def test_item(opprof, ids):
    def embed(model):
        pooled = model(ids).pooler_output
        return [pooled[0, n].item() for n in range(120)] if PLANTED else pooled

    opprof(embed, minilm())


def test_slower_python(opprof, ids):
    requests = [{"id": n, "tags": ["a", "b"]} for n in range(8000)]  # about +50%

    def validate_requests():
        return copy.deepcopy(requests) if PLANTED else requests

    opprof(lambda model: (validate_requests(), model(ids)), minilm())


def test_retained(opprof, ids):
    def embed(model):
        hidden = model(ids).last_hidden_state
        KEPT.extend([hidden] * PLANTED)

    opprof(embed, minilm())


def pool(hidden, temperature):
    mean = hidden.mean(1)
    if PLANTED and temperature == "logged":
        print(end="")
    return torch.nn.functional.normalize(mean) * len(temperature)


def test_graph_break(opprof, ids):
    torch.compiler.reset()
    model, compiled = minilm(), torch.compile(pool)
    opprof(lambda: compiled(model(ids).last_hidden_state, "logged"))


def test_recompile(opprof, ids):
    torch.compiler.reset()
    model, compiled = minilm(), torch.compile(pool)
    for count in opprof.steps():
        compiled(model(ids).last_hidden_state, "cold" if PLANTED and count > 8 else "warm")


def test_good_cache(opprof, generate):
    opprof(generate, use_cache=PLANTED)


def test_good_clone(opprof, ids):
    def embed(model):
        hidden = model(ids).last_hidden_state
        return hidden.clone() if PLANTED else hidden

    opprof(embed, minilm())
