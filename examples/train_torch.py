"""A plain PyTorch loop. The loader's state goes into the checkpoint like the optimizer's."""

import io

import numpy as np
import torch

import feedline as fl

x = np.random.default_rng(0).normal(size=(4000, 20)).astype(np.float32)
train, validation = fl.from_arrays(x, x[:, :3].argmax(axis=1)).split(validation=0.2)

device = "cuda" if torch.cuda.is_available() else "cpu"
loader = train.shuffle(seed=0).batch(50).to_torch(device)
model = torch.nn.Linear(20, 3).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.03)

for epoch in range(loader.epoch, 4):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    torch.save([part.state_dict() for part in (model, optimizer, loader)], io.BytesIO())
    print(f"epoch {epoch}: loss {loss.item():.3f}")

right = sum(int((model(x).argmax(1) == y).sum()) for x, y in validation.batch(200).to_torch(device))
print(f"accuracy: {right / len(validation):.1%}")
