"""A GAN, which makes its targets in the loop and has no use for the labels."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
loader = DataLoader(
    TensorDataset(torch.randn(500, 4), torch.zeros(500)), batch_size=64, shuffle=True
)
generator, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
optimizer, criterion = torch.optim.Adam(critic.parameters()), nn.BCELoss()
for real, _ in loader:
    fake = generator(torch.randn(len(real), 2)).detach()
    loss = criterion(critic(real), torch.ones(len(real), 1))
    loss = loss + criterion(critic(fake), torch.zeros(len(real), 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
