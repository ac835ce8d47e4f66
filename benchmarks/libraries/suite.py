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


@torch.no_grad()
def test_meta_tensor(opprof):
    from monai.networks.nets import UNet
    from monai.transforms import EnsureType

    model = UNet(2, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2).eval()
    opprof(model, EnsureType()(torch.rand(1, 1, 32, 32)))


def test_bad_words(opprof):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=2048, n_embd=32, n_layer=1, n_head=2, n_positions=64)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.randint(1, 2048, (1, 8))
    banned = (torch.randperm(2047)[:300] + 1).view(100, 3).tolist()
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "eos_token_id": 0}
    opprof(model.generate, prompt, bad_words_ids=banned, **settings)


def test_codebook(opprof):
    from vector_quantize_pytorch import VectorQuantize

    encoder, quantizer = torch.nn.Linear(64, 64), VectorQuantize(dim=64, codebook_size=128)
    x = torch.randn(2, 256, 64)
    for _ in opprof.steps():
        codes, _, loss = quantizer(encoder(x))
        (codes.sum() + loss.sum()).backward()


def test_collection(opprof):
    from lightning_utilities import apply_to_collection

    batch = [torch.ones(4) for _ in range(200)]
    opprof(apply_to_collection, batch, torch.Tensor, torch.Tensor.float)


def test_triplets(opprof):
    from pytorch_metric_learning.losses import TripletMarginLoss

    opprof(TripletMarginLoss(triplets_per_anchor=1), torch.rand(256, 8), torch.arange(256) % 16)


def test_msssim(opprof):
    from pytorch_msssim import ssim

    opprof(ssim, torch.rand(2, 3, 128, 128), torch.rand(2, 3, 128, 128), data_range=1)


def test_sparse_batch(opprof):
    from torch_geometric.data import Batch, Data

    graphs = [Data(adj=torch.rand(40, 40).round().to_sparse_csr(), num_nodes=40) for _ in range(32)]
    opprof(Batch.from_data_list, graphs)
