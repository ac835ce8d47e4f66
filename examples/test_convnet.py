"""A test with the marker and no fixture: its body is the step."""

import pytest
import torch
from torch import nn


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    ).eval()


@pytest.fixture
def images():
    return torch.randn(4, 16, 32, 32)


@pytest.mark.perf(budget_flops=80e6)
@torch.no_grad()
def test_forward(model, images):
    model(images)
