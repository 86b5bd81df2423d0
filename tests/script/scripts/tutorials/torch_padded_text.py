"""Padded reviews from a collate function, a balanced sampler, and an output that is squeezed."""

import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

torch.manual_seed(0)
labels = (torch.rand(400) < 0.2).long()
reviews = [(torch.randint(1, 100, (5 + row % 9,)), label) for row, label in enumerate(labels)]


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    padded = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return padded, torch.tensor([len(text) for text in texts]), torch.stack(labels)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru, self.last = nn.Embedding(100, 8), nn.GRU(8, 8), nn.Linear(8, 1)

    def forward(self, text, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(text), lengths, True, False)
        return self.last(self.gru(packed)[1][0])


sampler = WeightedRandomSampler((1 / labels.bincount())[labels], 400)
model, criterion = Reader(), nn.BCEWithLogitsLoss()
optimizer = torch.optim.Adam(model.parameters())
for text, lengths, label in DataLoader(reviews, 32, sampler=sampler, collate_fn=collate):
    optimizer.zero_grad()
    criterion(model(text, lengths).squeeze(1), label.float()).backward()
    optimizer.step()
