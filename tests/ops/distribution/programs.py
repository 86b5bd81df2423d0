"""What each rank runs: python programs.py NAME FOLDER ...

They meet through a file or on 127.0.0.1: PyTorch's default store would listen on every address.
"""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl

EPOCHS, GLOBAL_BATCH = 2, 12


def data(count):
    rng = np.random.default_rng(count)
    return fl.from_arrays(rng.random((count, 4), "f4"), rng.random((count, 1), "f4"))


def training_batches(rows=58):
    noisy = data(rows).random_map(lambda x, y, rng: (x + rng.random(4, "f4"), y), seed=0)
    return noisy.shuffle(seed=0).batch(GLOBAL_BATCH)


def validation_batches():
    return data(25).batch(GLOBAL_BATCH)


def new_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def train(model, loader):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()


def masked_loss(model, loader):
    import torch

    totals = torch.zeros(2, dtype=torch.float64)
    with torch.no_grad():
        for (x, y), mask in loader:
            losses = ((model(x) - y) ** 2).mean(dim=1)
            totals += torch.stack([losses[mask].sum(), mask.sum()])
    torch.distributed.all_reduce(totals)
    return (totals[0] / totals[1]).item(), totals[1].item()


def fit_with_lightning(folder, devices, *, steps=-1, resume=False, built_early=None):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = new_model()

        def train_dataloader(self):
            return built_early or training_batches().distribute().to_torch()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "last", every_n_train_steps=3, enable_version_counter=False
    )
    model = Model()
    lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=EPOCHS,
        max_steps=steps,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, ckpt_path=folder / "last.ckpt" if resume else None)
    return model.layer.weight.tolist()


def listening_addresses():
    import psutil

    family = [psutil.Process(), psutil.Process().parent()]
    sockets = [one for process in family for one in process.net_connections("tcp")]
    return sorted({one.laddr.ip for one in sockets if one.status == "LISTEN"})


def shuffled_rows(count=24, seed=0):
    return fl.range(count).shuffle(seed=seed).batch(4)


def in_lockstep(loader, steps=4):
    """The error that some steps with a collective call each end with, if any."""
    import torch

    batches, error = iter(loader), None
    for _ in range(steps):
        try:
            next(batches, None)
        except fl.PlanError as caught:
            error = str(caught)
        torch.distributed.barrier()
    return error


def disagreements(rank):
    def loader(ds=None, **given):
        return (ds or shuffled_rows()).distribute(**given).to_torch()

    ahead, mended, resumed, in_order = loader(), loader(), loader(), loader(fl.range(24).batch(4))
    if rank == 0:
        list(ahead), list(mended), list(in_order), list(loader(shuffled_rows(8)))
        next(iter(saved := loader()))
        resumed.load_state_dict(saved.state_dict())
    mended.set_epoch(1)
    noisy = fl.range(24).random_map(lambda x, rng: x + rng.random()).batch(4)
    loaders = {
        "seeds": loader(shuffled_rows(seed=rank)),
        "data": loader(fl.from_arrays(np.arange(24) + rank).batch(4)),
        "extra epoch": ahead,
        "loaded on one": resumed,
        "set_epoch": mended,
        "extra epoch in order": in_order,
        "own draws": loader(noisy),
        "meant": loader(shuffled_rows(seed=rank), rank=rank, world_size=2),
        "two at once": zip(loader(), loader(shuffled_rows(seed=1)), strict=True),
    }
    return {name: in_lockstep(loader) for name, loader in loaders.items()}


def sharded_by_accelerate(rank):
    import accelerate

    prepare = accelerate.Accelerator(cpu=True).prepare
    datasets = {
        "whole": fl.range(24).shuffle().batch(4),
        "same generator": fl.from_generator(lambda: range(24)).batch(4),
        "own generator": fl.from_generator(lambda: range(rank, 24, 2)).batch(4),
        "own rows": fl.from_arrays(np.arange(rank, 24, 2)).batch(4),
        "distributed": shuffled_rows().distribute(),
    }
    return {name: in_lockstep(prepare(ds.to_torch())) for name, ds in datasets.items()}


def ddp(folder):
    import torch

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    train_loader = training_batches().distribute().to_torch()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", None, ranks, rank)
    model = new_model()
    train(torch.nn.parallel.DistributedDataParallel(model), train_loader)
    validation = validation_batches().distribute(remainder="pad")
    result = {
        "weights": model.weight.tolist(),
        "loss": masked_loss(model, validation.to_torch()),
        "resident loss": masked_loss(model, validation.to_torch(resident=True)),
        "explain": validation.explain(),
        "disagreements": disagreements(rank),
        "accelerate": sharded_by_accelerate(rank),
        "listens on": listening_addresses(),
    }
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return rank, result


def rows_in_lightning(folder):
    """The rows that this rank gets in each loop, and the errors of loaders that are not shared."""
    import lightning
    import torch

    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self, train):
            super().__init__()
            self.weight, self.train_rows = torch.nn.Parameter(torch.zeros(1)), train

        def train_dataloader(self):
            return self.train_rows.to_torch()

        def val_dataloader(self):
            return fl.range(7).batch(4).distribute(remainder="pad").to_torch()

        def training_step(self, rows):
            seen.setdefault("train", []).append(rows.tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            rows, mask = batch
            seen.setdefault(self.trainer.state.stage.value, []).extend(rows[mask].tolist())
            return self.weight.sum()

        test_dataloader = predict_dataloader = val_dataloader
        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(loop, ds=None, path=None, **options):
        quiet = ["logger", "enable_progress_bar", "enable_model_summary"]
        options |= dict.fromkeys(quiet, False) | {"enable_checkpointing": "callbacks" in options}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        seen.clear()
        try:
            getattr(trainer, loop)(Model(ds), ckpt_path=path)
        except fl.PlanError as error:
            return str(error)
        return dict(seen)

    def stream():
        return fl.range(12).shuffle(seed=0).filter(lambda _: True).batch(4).distribute()

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "rows", every_n_train_steps=4)
    found = {loop: run(loop) for loop in ("validate", "test", "predict")}
    found["fit"] = run("fit", stream(), max_epochs=2, callbacks=[saver])
    found["resumed"] = run("fit", stream(), folder / "rows.ckpt", max_epochs=3)
    found["whole"] = run("fit", shuffled_rows(), max_epochs=1)
    found["meant"] = run("fit", shuffled_rows(), max_epochs=1, use_distributed_sampler=False)

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    share, whole = fabric.setup_dataloaders(stream().to_torch(), shuffled_rows().to_torch())
    meant = fabric.setup_dataloaders(shuffled_rows().to_torch(), use_distributed_sampler=False)
    found["fabric"] = [[rows.tolist() for rows in share], in_lockstep(whole), in_lockstep(meant)]
    return found


def lightning(folder):
    """Lightning starts the second process itself, once `fit` is called."""
    import torch

    start = torch.distributed.init_process_group
    torch.distributed.init_process_group = partial(start, init_method=f"file://{folder}/store")
    alone = {"WORLD_SIZE": os.environ.pop("WORLD_SIZE")} if "WORLD_SIZE" in os.environ else {}
    early = training_batches().distribute().to_torch()
    os.environ.update(alone)
    result = {"weights": fit_with_lightning(folder / "whole", 2)}
    fit_with_lightning(folder / "broken", 2, steps=8)
    result["rows"] = rows_in_lightning(folder)
    try:
        fit_with_lightning(folder / "early", 2, built_early=early)
    except fl.PlanError as error:
        result["built early"] = str(error)
    # Rank 0 is the process that the test waits for.
    (folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.barrier()
    return None, None


def start_jax(address, rank):
    import jax
    from jaxlib import _jax

    jax.config.update("jax_num_cpu_devices", 2)
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def keras_rows():
    x = np.arange(1, 17, dtype="f4")[:, None]
    return fl.from_arrays(x, x * x)


def keras_job(folder, ds, *, stop_after=None):
    """Trains and validates. The weight that it ends with depends on the rows' order."""
    import keras

    x = keras.Input((1,))
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Model(x, dense(x) + 0 * keras.layers.Dropout(0.5, seed=0)(x))
    model.compile(keras.optimizers.SGD(0.001, momentum=0.5), "mse", metrics=["mae"])
    data, states = ds.to_keras(), []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            states.append(ds.state_dict())
            if len(states) == stop_after:
                raise KeyboardInterrupt

    callbacks = [data.callback(folder, save_freq=1), Watch()]
    validation = keras_rows().take(14).batch(4).to_keras()
    with suppress(KeyboardInterrupt):
        model.fit(data, validation_data=validation, epochs=2, verbose=0, callbacks=callbacks)
    return model, [[state["epoch"], state["position"]] for state in states]


def keras_ranks(folder, wait):
    def share():
        def noted(x, y):
            fetched.append(x[:, 0].tolist())
            return x, y

        return keras_rows().shuffle(seed=0).batch(4).distribute().map(noted)

    import keras

    fetched = []
    _, first = keras_job(folder / "run", share(), stop_after=6)
    wait()
    kept = sorted(path.name for path in (folder / "run").iterdir())
    wait()
    model, rest = keras_job(folder / "run", share())
    wait()
    inputs, weights = keras_rows().map(lambda x, _: x).batch(4), model.get_weights()
    result = {
        "steps": first + rest,
        "last rows": fetched[-2:],
        "kept": kept,
        "left": os.listdir(folder / "run"),
        "weight": weights[0].item(),
        "val_mae": model.history.history["val_mae"][-1],
        "mae": model.evaluate(keras_rows().batch(4).distribute().to_keras(), verbose=0)[1],
    }
    if keras.backend.backend() == "jax":  # Keras cannot join outputs that lie in several processes.
        keras.distribution.set_distribution(None)
        model = keras.models.clone_model(model)
        model.set_weights(weights)
    return result | {"predicted": model.predict(inputs.distribute().to_keras(), verbose=0).tolist()}


def keras_on_torch(folder, rank):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", None, 2, int(rank))
    result = keras_ranks(folder, torch.distributed.barrier)
    whole = keras_rows().batch(4)
    _, result["meant"] = keras_job(None, whole.distribute(rank=0, world_size=1))
    try:
        keras_job(None, whole)
    except (fl.PlanError, RuntimeError) as error:  # The rank that sees it first leaves the other.
        result["whole"] = str(error)
    return rank, result


def jax_process(folder, address, rank):
    import jax
    from jax.experimental.multihost_utils import sync_global_devices
    from jax.sharding import NamedSharding, PartitionSpec

    start_jax(address, rank)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    by_rows, copied = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], []))
    gathered = jax.jit(lambda batch: batch, out_shardings=copied)

    def whole(ds):
        return [jax.tree.map(lambda a: a.tolist(), gathered(batch)) for batch in ds.to_jax(by_rows)]

    def refusal(ds, sharding):
        try:
            list(ds.to_jax(sharding))
        except fl.FeedlineError as error:
            return str(error)

    batches = training_batches(rows=56)
    result = {
        "batches": whole(batches.distribute()),
        "padded": whole(fl.range(15).batch(8).distribute(remainder="pad")),
        "weighted": whole(fl.range(8).batch(8).map(lambda x: (x, 0.5)).distribute()),
        "not distributed": refusal(batches, by_rows),
        "copied": refusal(batches.distribute(), copied),
        "listens on": listening_addresses(),
    }
    import keras

    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    result["keras"] = keras_ranks(folder, partial(sync_global_devices, "wait"))
    jax.distributed.shutdown()
    return rank, result


def elastic(folder, steps):
    """Takes some steps from the saved state on, with nothing but the launcher's variables."""
    rows = fl.read_tfrecord(folder.parent / "rows.tfrecord").select("row")
    ds = rows.shuffle(seed=0).batch(GLOBAL_BATCH).distribute()
    if (saved := folder.parent / "state.json").exists():
        ds.load_state_dict(json.loads(saved.read_text()))
    batches = (batch["row"].tolist() for _ in range(9) for batch in ds)
    return os.environ["RANK"], {
        "parts": list(islice(batches, int(steps))),
        "state": ds.state_dict(),
    }


if __name__ == "__main__":
    name, where, *more = sys.argv[1:]
    own_rank, found = globals()[name](Path(where), *more)
    if found is not None:
        (Path(where) / f"rank-{own_rank}.json").write_text(json.dumps(found))
