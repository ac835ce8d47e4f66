"""Steps of five kinds of model, and of Llama at 8B. Each function makes one and returns it."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 4000}


def training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, [model, optimizer]


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=688, num_key_value_heads=2)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(4000, (2, 256))
    model.gradient_checkpointing_enable()
    return training(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)


def bert():
    config = transformers.BertConfig(**SMALL, intermediate_size=1024)
    model, tokens = transformers.BertForMaskedLM(config), torch.randint(4000, (4, 128))
    return training(model, lambda: model(tokens, labels=tokens).loss)


def convolutions():
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    images, labels = torch.randn(8, 3, 48, 48), torch.randint(10, (8,))
    return training(model, lambda: F.cross_entropy(model(images), labels))


class Experts(nn.Module):
    """Each expert picks a fixed number of tokens, so that no shape depends on the data."""

    def __init__(self, width=256, experts=8):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / 16)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / 16)

    def forward(self, x):
        weights, picked = self.router(x).softmax(-1).T.topk(len(x) // 4)
        out = F.silu(x[picked] @ self.up) @ self.down * weights[..., None]
        return x.index_add(0, picked.flatten(), out.flatten(0, 1))


def experts():
    model, x = nn.Sequential(Experts(), Experts()), torch.randn(1024, 256)
    return training(model, lambda: model(x).square().mean())


def decoding():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=688)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(4000, (4, 128))

    @torch.no_grad()
    def step():
        cache, tokens = transformers.DynamicCache(config=config), prompt
        for _ in range(4):
            logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
            tokens = logits.argmax(-1)

    return step, [model]


KINDS = [llama, bert, convolutions, experts, decoding]
