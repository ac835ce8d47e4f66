"""A training loop: the loop's body is the step, and loading batches is not measured."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@pytest.mark.perf(warmup=2, active=5, repeat=2)
def test_training_step(opprof):
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = TensorDataset(torch.randn(512, 128), torch.randint(10, (512,)))

    for features, labels in opprof.steps(DataLoader(data, batch_size=64)):
        with opprof.region("forward"):
            loss = F.cross_entropy(model(features), labels)
        with opprof.region("update"):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    assert loss.isfinite()
