"""Linear regression with bare tensors, a loss by hand and no optimizer."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(500, 3)
y = x @ torch.tensor([[2.0], [-1.0], [0.5]]) + torch.randn(500, 1)
weights, bias = torch.randn(3, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
for xb, yb in DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True):
    ((xb @ weights + bias - yb) ** 2).mean().backward()
    with torch.no_grad():
        for tensor in (weights, bias):
            tensor -= 0.1 * tensor.grad
            tensor.grad.zero_()
