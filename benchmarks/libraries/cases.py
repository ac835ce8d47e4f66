"""The slowdowns. Their causes are model-labelled, from the two releases' source.

Where a release made something faster, the one before it stands for the slowdown.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    package: str
    fast: str
    slow: str
    cause: tuple[str, ...]  # the function, its file or the argument; any one of them names it
    needs: str = ""
    paired: bool = False
    tolerance: float = 0.1


_HUB = (
    "safetensors==0.4.5 requests==2.32.3 urllib3==2.2.3 idna==3.10 certifi==2024.8.30 "
    "charset-normalizer==3.4.0 tqdm==4.67.1 pyyaml==6.0.2"
)
#: These shaped the code.
KNOWN = {
    # huggingface/transformers#41856
    "causal_skip": Case(
        "transformers",
        "4.53.0",
        "4.53.1",
        ("create_causal_mask", "masking_utils.py", "is_causal"),
        f"{_HUB} huggingface-hub==0.34.4 regex==2024.11.6 tokenizers==0.21.4",
    ),
    # huggingface/transformers#46315
    "added_tokens": Case(
        "transformers",
        "5.12.0",
        "5.9.0",
        ("_convert_token_to_id_with_added_voc", "tokenization_python.py"),
        f"{_HUB} huggingface-hub==1.5.0 regex==2025.11.3 tokenizers==0.22.1 httpx==0.28.1 "
        "httpcore==1.0.9 h11==0.16.0 anyio==4.11.0 sniffio==1.3.1 typer==0.20.0 click==8.3.0",
    ),
    # huggingface/diffusers#9526
    "unet_dtype": Case(
        "diffusers",
        "0.31.0",
        "0.30.3",
        ("get_parameter_dtype", "modeling_utils.py"),
        f"{_HUB} huggingface-hub==0.23.5 regex==2024.11.6 pillow==11.0.0 "
        "importlib-metadata==8.5.0 zipp==3.21.0",
        paired=True,
        tolerance=0.02,
    ),
    # kornia/kornia#1385
    "gaussian_blur": Case("kornia", "0.6.2", "0.5.11", ("gaussian_blur2d", "filters/gaussian.py")),
    # Lightning-AI/torchmetrics#1231
    "ssim_state": Case(
        "torchmetrics",
        "0.10.0",
        "0.9.3",
        ("StructuralSimilarityIndexMeasure.update", "torchmetrics/image/ssim.py"),
        "setuptools==65.5.0",
    ),
    # Project-MONAI/MONAI#4462: images become a tensor subclass, which handles every operator.
    "meta_tensor": Case(
        "monai",
        "0.9.0",
        "0.9.1",
        ("data/meta_tensor.py", "MetaTensor", "__torch_function__"),
        "setuptools==65.5.0",
    ),
    # huggingface/transformers#22168: a loop over the banned sequences calls operators for each.
    "bad_words": Case(
        "transformers",
        "4.30.2",
        "4.31.0",
        ("logits_process.py:65", "SequenceBiasLogitsProcessor"),
        f"{_HUB} huggingface-hub==0.23.5 regex==2024.11.6 tokenizers==0.13.3",
    ),
    # pyg-team/pytorch_geometric#8664: sparse tensors are joined by way of their edge lists.
    "sparse_batch": Case(
        "torch-geometric",
        "2.5.0",
        "2.4.0",
        ("cat at", "utils/sparse.py"),
        f"{_HUB} psutil==6.1.0 pyparsing==3.2.0",
    ),
}
#: These were run only once the code was finished. One that comes to shape it moves to KNOWN.
UNSEEN = {
    # lucidrains/vector-quantize-pytorch#56: a running average comes to keep its autograd graph.
    "codebook": Case(
        "vector-quantize-pytorch",
        "1.6.11",
        "1.6.14",
        ("EuclideanCodebook.forward", "embed_avg", "lerp at"),
        "einops==0.6.1",
    ),
    # The later release has a short cut for flat collections.
    "collection": Case(
        "lightning-utilities",
        "0.10.0",
        "0.9.0",
        ("apply_to_collection", "apply_func.py"),
        "setuptools==65.5.0",
    ),
    # KevinMusgrave/pytorch-metric-learning#192: a Python loop over the labels.
    "triplets": Case(
        "pytorch-metric-learning",
        "0.9.99",
        "0.9.92",
        ("get_random_triplet_indices", "loss_and_miner_utils.py"),
    ),
    # The earlier release joins five images into one, and transposes it between convolutions.
    "msssim": Case("pytorch-msssim", "0.2.1", "0.1.1", ("gaussian_filter", "_ssim at")),
}
CASES = KNOWN | UNSEEN
