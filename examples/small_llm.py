"""A small language model and its data, for the tests in test_small_llm.py."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEADS = 256, 64, 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, past=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        return x + self.mlp(x + mixed.transpose(1, 2).flatten(2)), (k, v)


class Model(nn.Module):
    def __init__(self, width=WIDTH, layers=2):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens, cache=None):
        """Returns the logits, and the cache for the next token."""
        x, keys_and_values = self.embedding(tokens), []
        for number, block in enumerate(self.blocks):
            x, own = block(x, cache and cache[number])
            keys_and_values.append(own)
        return self.head(x), keys_and_values


@torch.no_grad()
def generate(model, prompt):
    """Yields one token after another, without end."""
    logits, cache = model(prompt)
    while True:
        token = logits[:, -1:].argmax(-1)
        yield token.item()
        logits, cache = model(token, cache)


@torch.no_grad()
def score(model, texts):
    """The likeliest next word's probability after each text."""
    return model(texts)[0][:, -1].softmax(-1).amax(-1)


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, number):
        text = f"This is text number {number}. " * 400
        counts = [0] * WORDS
        for char in text:
            counts[ord(char)] += 1
        return torch.tensor(counts)
