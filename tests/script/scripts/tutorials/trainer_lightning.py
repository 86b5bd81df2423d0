"""An autoencoder as a LightningModule, with a data module."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(L.LightningDataModule):
    def setup(self, stage):
        rows = TensorDataset(torch.rand(500, 1, 6, 6), torch.randint(0, 10, (500,)))
        self.fitted, self.held = random_split(rows, [400, 100])

    def train_dataloader(self):
        return DataLoader(self.fitted, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.held, batch_size=32)


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 36))

    def training_step(self, batch, index):
        x = batch[0].view(batch[0].size(0), -1)
        loss = nn.functional.mse_loss(self.decoder(self.encoder(x)), x)
        self.log("loss", loss)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(0)
L.Trainer(max_epochs=3).fit(Autoencoder(), datamodule=Digits())
