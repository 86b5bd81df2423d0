"""A main function, log-softmax, and raw pixels that the loop flattens and scales."""

import argparse

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = torch.nn.Linear(64, 16), torch.nn.Linear(16, 10)

    def forward(self, x):
        return F.log_softmax(self.last(F.relu(self.hidden(x))), dim=1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=48)
    size = parser.parse_args().batch_size
    torch.manual_seed(0)
    rows = TensorDataset(torch.randint(0, 256, (700, 8, 8)), torch.randint(1, 11, (700,)).float())
    parts = dict(zip(("train", "val"), random_split(rows, [500, 200]), strict=True))
    loaders = {name: DataLoader(part, size, name == "train") for name, part in parts.items()}
    model = Net()
    optimizer = torch.optim.Adadelta(model.parameters())
    for data, target in loaders["train"]:
        data = data.view(data.size(0), -1).float()
        data /= 255
        optimizer.zero_grad()
        F.nll_loss(model(data), target.long() - 1).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
