"""The trial's workloads. Each function builds its inputs and returns the step.

Try a rule on recordings of TUNING, and check it on HELD_OUT. A workload that has shaped a rule
moves to TUNING.
"""

import json
import time
import timeit

import torch
import torch.nn.functional as F
from torch import nn

TUNING, HELD_OUT = {}, {}


def workload(group):
    return lambda build: group.setdefault(build.__name__, build)


def spin(time_us):
    until_ns = time.perf_counter_ns() + time_us * 1000
    while time.perf_counter_ns() < until_ns:
        pass


def slowed(step, fraction):
    """Lengthens each step by a fraction of its own time, and leaves its counted work alone."""
    # The wrapper is part of the step, and a sixth of the shortest one.
    wrapper_ns = min(timeit.repeat(_wrapped(lambda: None, 0.0, 0), number=100, repeat=5)) * 1e7
    return _wrapped(step, fraction, wrapper_ns)


def _wrapped(step, fraction, wrapper_ns):
    clock = time.perf_counter_ns

    def slower():
        start_ns = clock()
        step()
        until_ns = (clock() - start_ns + wrapper_ns) * fraction + clock()
        while clock() < until_ns:
            pass

    return slower


def inference(model, *inputs):
    model.eval().requires_grad_(False)
    return lambda: model(*inputs)


def training(model, x, optimizer_type):
    optimizer = optimizer_type(model.parameters(), lr=1e-6)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


@workload(TUNING)
def add_3us():
    x = torch.randn(256)
    return lambda: x + x


@workload(TUNING)
def linear_small():
    return inference(nn.Linear(64, 64), torch.randn(16, 64))


@workload(TUNING)
def matmul():
    x = torch.randn(320, 320)
    return lambda: x @ x


@workload(TUNING)
def matmul_100ms():
    x = torch.randn(1600, 1600)
    return lambda: x @ x


@workload(TUNING)
def elementwise_4mb():
    x = torch.randn(1 << 20)
    return lambda: (x * 2 + x).relu()


@workload(TUNING)
def copy_40mb():
    return torch.randn(10_000_000).clone


@workload(TUNING)
def softmax():
    x = torch.randn(512, 1024)
    return lambda: x.softmax(-1)


@workload(TUNING)
def conv_block():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    return inference(model, torch.randn(4, 16, 32, 32))


@workload(TUNING)
def attention():
    q = torch.randn(2, 4, 192, 32)
    return lambda: F.scaled_dot_product_attention(q, q, q)


@workload(TUNING)
def tiny_ops():
    x = torch.randn(8)
    return lambda: [x.sin().add(1).mul(2) for _ in range(40)]


@workload(TUNING)
def mlp_training():
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10))
    return training(model, torch.randn(64, 128), torch.optim.SGD)


@workload(TUNING)
def encoder_layer():
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    return inference(layer, torch.randn(4, 64, 128))


@workload(TUNING)
def sleep_2ms():
    return lambda: time.sleep(0.002)


@workload(TUNING)
def spin_1ms():
    return lambda: spin(1000)


@workload(TUNING)
def matmul_and_sleep():
    x = torch.randn(320, 320)
    return lambda: (x @ x, time.sleep(0.001))


@workload(TUNING)
def ops_and_spin():
    ops = tiny_ops()
    return lambda: (ops(), spin(400))


@workload(TUNING)
def view_and_sum():
    x = torch.randn(32, 32)
    return lambda: x.t().sum(0)


@workload(TUNING)
def layer_norm():
    return inference(nn.LayerNorm(768), torch.randn(256, 768))


@workload(TUNING)
def batched_matmul():
    x = torch.randn(64, 48, 48)
    return lambda: x @ x


@workload(TUNING)
def embedding():
    return inference(nn.Embedding(50_000, 128), torch.randint(50_000, (8192,)))


@workload(TUNING)
def transposed_copy():
    return torch.randn(900, 900).t().contiguous


@workload(TUNING)
def sort():
    return torch.randn(20_000).sort


@workload(TUNING)
def lstm():
    return inference(nn.LSTM(64, 128), torch.randn(32, 8, 64))


@workload(TUNING)
def depthwise_conv():
    return inference(nn.Conv2d(64, 64, 3, groups=64), torch.randn(2, 64, 48, 48))


@workload(TUNING)
def fft():
    x = torch.randn(64, 4096)
    return lambda: torch.fft.rfft(x)


@workload(TUNING)
def transformer_training():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return training(layer, torch.randn(4, 64, 128), torch.optim.AdamW)


@workload(TUNING)
def module_stack():
    return inference(nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))), torch.randn(1, 8))


@workload(TUNING)
def python_preprocessing():
    text = json.dumps([[float(n)] * 16 for n in range(200)])
    return lambda: torch.tensor(json.loads(text)).mean()


@workload(TUNING)
def spin_10ms():
    return lambda: spin(10_000)


@workload(TUNING)
def conv_sleep_and_spin():
    conv = conv_block()
    return lambda: (conv(), time.sleep(0.0005), spin(500))


@workload(HELD_OUT)
def dot():
    x = torch.randn(1024)
    return lambda: x.dot(x)


@workload(HELD_OUT)
def cross_entropy():
    logits, labels = torch.randn(32, 100), torch.randint(100, (32,))
    return lambda: F.cross_entropy(logits, labels)


@workload(HELD_OUT)
def cholesky():
    x = torch.randn(400, 400, dtype=torch.float64)
    positive = x @ x.T + torch.eye(400)
    return lambda: torch.linalg.cholesky(positive)


@workload(HELD_OUT)
def vocabulary_head():
    return inference(nn.Linear(512, 8000), torch.randn(256, 512))


@workload(HELD_OUT)
def grow_cache():
    cache, token = torch.randn(8, 2048, 128), torch.randn(8, 1, 128)
    return lambda: torch.cat((cache, token), 1)


@workload(HELD_OUT)
def scatter_add():
    rows, index = torch.randn(20_000, 32), torch.randint(5000, (20_000,))
    return lambda: torch.zeros(5000, 32).index_add_(0, index, rows)


@workload(HELD_OUT)
def top_k():
    logits = torch.randn(8, 32_000)
    return lambda: logits.topk(50)


@workload(HELD_OUT)
def upsample():
    image = torch.randn(1, 3, 224, 224)
    return lambda: F.interpolate(image, scale_factor=2, mode="bilinear")


@workload(HELD_OUT)
def norm_and_gelu():
    return inference(nn.Sequential(nn.GroupNorm(8, 64), nn.GELU()), torch.randn(2, 64, 32, 32))


@workload(HELD_OUT)
def gru_cell_loop():
    cell, x = nn.GRUCell(16, 16).requires_grad_(False), torch.randn(30, 1, 16)
    return lambda: [cell(token) for token in x]


@workload(HELD_OUT)
def collate():
    samples = [{"x": torch.randn(64), "label": n} for n in range(128)]
    return lambda: torch.utils.data.default_collate(samples)


@workload(HELD_OUT)
def conv_training():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3))
    return training(model, torch.randn(32, 3, 64, 64), torch.optim.Adam)


@workload(HELD_OUT)
def sleep_20ms():
    return lambda: time.sleep(0.02)


@workload(HELD_OUT)
def spin_100us():
    return lambda: spin(100)


@workload(HELD_OUT)
def wait_collate_and_top_k():
    batch, sample = collate(), top_k()
    return lambda: (time.sleep(0.003), batch(), sample())
