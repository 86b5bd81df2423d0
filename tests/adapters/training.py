"""Training loops that checkpoint, can be killed, and resume: python -m ... LOOP FOLDER KILL_AT.

Each takes 3 epochs of 7 steps, and returns its weights and how many steps this process took.
"""

import json
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import feedline as fl

EPOCHS = 3


def pipeline(streams=False):
    rng = np.random.default_rng(0)
    ds = fl.from_arrays(rng.random((52, 4), "f4"), rng.random((52, 1), "f4"))
    ds = ds.filter(lambda *_: True) if streams else ds
    noisy = ds.shuffle(20, seed=0).random_map(
        lambda x, y, rng: (x + rng.random(4, "f4"), y), seed=0
    )
    return noisy.batch(8)


class Killer:
    def __init__(self, kill_at):
        self.kill_at, self.steps = kill_at, 0

    def step(self, *_, **__):
        self.steps += 1
        if self.steps == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def keras_loop(folder, kill_at):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dropout(0.3, seed=1)]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    data, killer = pipeline().to_keras(), Killer(kill_at)

    class Kill(keras.callbacks.Callback):
        on_train_batch_end = killer.step

    callbacks = [data.callback(path=folder, save_freq=3), Kill()]
    model.fit(data, epochs=EPOCHS, verbose=0, shuffle=False, callbacks=callbacks)
    return [weight.tolist() for weight in model.get_weights()], killer.steps


def torch_loop(folder, kill_at):
    import torch

    torch.manual_seed(0)
    model, loader, killer = torch.nn.Linear(4, 1), pipeline().to_torch(), Killer(kill_at)
    optimizer = torch.optim.Adam(model.parameters())
    parts, file = (model, optimizer, loader), folder / "checkpoint.pt"
    for part, state in zip(parts, torch.load(file) if file.exists() else (), strict=False):
        part.load_state_dict(state)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            torch.save([part.state_dict() for part in parts], file)
            killer.step()
    return model.weight.tolist(), killer.steps


def accelerate_loop(folder, kill_at):
    import torch
    from accelerate import Accelerator

    torch.manual_seed(0)
    accelerator, model, killer = Accelerator(cpu=True), torch.nn.Linear(4, 1), Killer(kill_at)
    parts = model, torch.optim.Adam(model.parameters()), pipeline().to_torch(accelerator.device)
    model, optimizer, loader = accelerator.prepare(*parts)
    accelerator.register_for_checkpointing(loader)
    if (folder / "state").exists():
        accelerator.load_state(folder / "state")
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            accelerator.save_state(folder / "state")
            killer.step()
    return model.weight.tolist(), killer.steps


def jax_loop(folder, kill_at):
    import jax

    gradient = jax.jit(jax.grad(lambda w, x, y: ((x @ w - y) ** 2).mean()))
    weights, loader, killer = (
        np.zeros((4, 1), "f4"),
        pipeline(streams=True).to_jax(),
        Killer(kill_at),
    )
    if (file := folder / "checkpoint").exists():
        weights, state = pickle.loads(file.read_bytes())
        loader.load_state_dict(state)
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            weights = weights - 0.1 * gradient(weights, x, y)
            file.write_bytes(pickle.dumps((np.asarray(weights), loader.state_dict())))
            killer.step()
    return weights.tolist(), killer.steps


def lightning_loop(folder, kill_at, *, streams=False, endless=False, every_step=True):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    killer = Killer(kill_at)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            killer.step()
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    model, file = Model(), folder / "last.ckpt"
    saver = ModelCheckpoint(folder, save_last=True, every_n_train_steps=1 if every_step else None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        max_steps=21 if endless else -1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    ds = pipeline(streams).repeat() if endless else pipeline(streams)
    trainer.fit(model, ds.to_torch(), ckpt_path=file if file.exists() else None)
    return model.layer.weight.tolist(), killer.steps


LOOPS = {
    "keras": keras_loop,
    "torch": torch_loop,
    "accelerate": accelerate_loop,
    "jax": jax_loop,
    "lightning": lightning_loop,
    "lightning-epoch": lambda *given: lightning_loop(*given, every_step=False),
    "lightning-stream": lambda *given: lightning_loop(*given, streams=True),
    "lightning-endless": lambda *given: lightning_loop(*given, endless=True),
}

if __name__ == "__main__":
    print(json.dumps(LOOPS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))))
