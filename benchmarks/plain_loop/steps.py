"""Steps whose costs a careless way of measuring would hide. Each function returns its step."""

import gc
import hashlib
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader


def matrix_product():
    x = torch.randn(256, 256)
    return lambda: x @ x


def small_operators():
    x = torch.randn(8)
    return lambda: [x + 1 for _ in range(100)]


def training_step():
    model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 128)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def copy_of_8_mb():
    return torch.rand(2_000_000).clone


def copy_of_36_mb():
    return torch.rand(9_000_000).clone


class Node:
    def __init__(self, parent):
        self.children, self.parent = [], parent
        if parent:
            parent.children.append(self)


def reference_cycles():
    def step():
        root = Node(None)
        for _ in range(5000):
            Node(root)

    return step


def explicit_collection():
    return gc.collect


def slow_every_tenth():
    numbers = itertools.count()
    return lambda: time.sleep(0.001 if next(numbers) % 10 else 0.02)


def thread_pool():
    blocks = [bytes(6_000_000)] * 2

    def step():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(hashlib.sha512, blocks))

    return step


class SlowDisk(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.008)
        return index


def loader_with_1_worker():
    return iter(DataLoader(SlowDisk(), num_workers=1)).__next__


def loader_with_2_workers():
    return iter(DataLoader(SlowDisk(), num_workers=2)).__next__


def child_process():
    return lambda: subprocess.run([sys.executable, "-c", "import json"], check=True)


STEPS = (
    *(matrix_product, small_operators, training_step, copy_of_8_mb, copy_of_36_mb),
    *(reference_cycles, explicit_collection, slow_every_tenth, thread_pool),
    *(loader_with_1_worker, loader_with_2_workers, child_process),
)
