"""A test for each case. Each imports its own library, since only that one is installed."""

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def test_causal_skip(opprof):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.GPTNeoXConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    model = transformers.GPTNeoXForCausalLM(config).eval()
    tokens = torch.arange(1024).remainder(256)[None]
    opprof(lambda: model(tokens, use_cache=False))


def test_added_tokens(opprof):
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    opprof(lambda: torch.tensor(tokenizer("A sentence of some length. " * 8).input_ids))


@torch.no_grad()
def test_unet_dtype(opprof):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8] * 3, norm_num_groups=4, **blocks).eval()
    noise = torch.randn(1, 3, 8, 8)
    opprof(lambda: unet(noise, timestep=10))


def test_gaussian_blur(opprof):
    import kornia

    batch = torch.rand(2, 3, 128, 128)
    opprof(lambda: kornia.filters.gaussian_blur2d(batch, kernel_size=(21, 21), sigma=(3.0, 3.0)))


def test_ssim_state(opprof):
    import torchmetrics

    ssim = torchmetrics.StructuralSimilarityIndexMeasure(data_range=1.0)
    clean = torch.rand(2, 3, 64, 64)
    opprof(lambda: ssim(clean.lerp(torch.rand_like(clean), 0.1), clean))
