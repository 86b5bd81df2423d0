"""Next tokens, with the loss over flattened positions."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randint(0, 40, (300, 13))), batch_size=16, shuffle=True)
embedding, lstm, head = nn.Embedding(40, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 40)
optimizer = torch.optim.AdamW(nn.ModuleList([embedding, lstm, head]).parameters())
for (tokens,) in loader:
    states, _ = lstm(embedding(tokens[:, :-1]))
    loss = F.cross_entropy(head(states).view(-1, 40), tokens[:, 1:].reshape(-1))
    optimizer.zero_grad()
    (loss / 2).backward()
    optimizer.step()
