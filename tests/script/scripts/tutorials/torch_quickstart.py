"""Train and test functions over two loaders, with a loss module."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Clothes(Dataset):
    def __init__(self, count):
        self.images = torch.randint(0, 256, (count, 1, 8, 8), dtype=torch.uint8)
        self.labels = torch.randint(0, 10, (count,)).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] / 255, self.labels[index]


def train(loader, model, loss_fn, optimizer):
    model.train()
    for x, y in loader:
        loss = loss_fn(model(x.to("cpu")), y.to("cpu"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def accuracy(loader, model):
    model.eval()
    return sum((model(x).argmax(1) == y).sum().item() for x, y in loader) / len(loader.dataset)


train_dataloader = DataLoader(Clothes(600), batch_size=64, shuffle=True, num_workers=2)
test_dataloader = DataLoader(Clothes(200), batch_size=64)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    print(accuracy(test_dataloader, model))
    train(train_dataloader, model, nn.CrossEntropyLoss(), optimizer)
torch.save(model.state_dict(), "model.pth")
