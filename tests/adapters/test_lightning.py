"""Lightning's loops, Fabric and Accelerate, in one process."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def sized(count=6, seed=0):
    return fl.range(count).shuffle(seed=seed).batch(2)


def stream(count=6, seed=1):
    return fl.range(count).shuffle(seed=seed).filter(lambda _: True).batch(2)


def epochs(ds, count):
    return [batch.tolist() for _ in range(count) for batch in ds]


def plain(batch):
    if isinstance(batch, list):
        return list(map(plain, batch))
    return None if batch is None else batch.tolist()


def module(fails_at=None):
    import lightning
    import torch

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
            self.trained, self.evaluated = [], []

        def training_step(self, batch):
            if len(self.trained) == fails_at:
                raise MemoryError
            self.trained.append(plain(batch))
            return self.weight.sum()

        def validation_step(self, batch, index, dataloader_idx=0):
            self.evaluated.append(plain(batch))
            return 0.0

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Recorder()


def trainer(**options):
    import lightning

    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


def combined(mode, *datasets):
    from lightning.pytorch.utilities import CombinedLoader

    return CombinedLoader([ds.to_torch() for ds in datasets], mode)


def saver(folder, hooks):
    """Saves a checkpoint in each of these hooks, and lists them with the steps taken so far."""
    import lightning

    def save(trainer, model, *_):
        if not trainer.sanity_checking:
            saved.append((folder / f"{len(saved)}.ckpt", len(model.trained)))
            trainer.save_checkpoint(saved[-1][0])

    saved = []
    return lightning.pytorch.callbacks.LambdaCallback(**dict.fromkeys(hooks, save)), saved


MODES = ["min_size", "max_size", "max_size_cycle"]
PAIRS = {
    "sized": lambda: (sized(4), sized(10)),
    "streams": lambda: (stream(10), stream(4)),
    "mixed": lambda: (sized(4), stream(10)),
}
RUNS = {
    "sized": (lambda: sized().to_torch(), {}),
    "stream": (lambda: stream().to_torch(), {}),
    "limited stream": (lambda: stream().to_torch(), {"limit_train_batches": 2}),
    "limited endless": (lambda: sized().repeat().to_torch(), {"limit_train_batches": 4}),
    "by steps": (lambda: stream().to_torch(), {"max_steps": 6}),
    "reloaded": (lambda: stream().to_torch(), {"reload_dataloaders_every_n_epochs": 1}),
} | {
    f"{mode} of {name}": (lambda mode=mode, pair=pair: combined(mode, *pair()), {})
    for mode in MODES
    for name, pair in PAIRS.items()
}


@pytest.mark.parametrize("run", RUNS)
def test_fit_goes_on_from_every_checkpoint_as_if_unbroken(run, tmp_path):
    loaders, options = RUNS[run]
    callback, saved = saver(tmp_path, ["on_train_batch_end", "on_train_epoch_end"])
    whole = module()
    trainer(max_epochs=2, callbacks=[callback], **options).fit(whole, loaders())
    for path, steps in saved[:-2]:
        rest = module()
        trainer(max_epochs=2, **options).fit(rest, loaders(), ckpt_path=path)
        assert rest.trained == whole.trained[steps:], path.name


@pytest.mark.parametrize("every", [1.0, 2])
@pytest.mark.parametrize("build", [sized, stream])
def test_fit_with_validation_of_the_same_dataset(build, every, tmp_path):
    def fit(model, path=None, **options):
        ds = build()
        run = trainer(max_epochs=2, val_check_interval=every, **options)
        run.fit(model, ds.to_torch(), ds.to_torch(), ckpt_path=path)
        return model.trained

    callback, saved = saver(tmp_path, ["on_train_batch_end", "on_validation_end"])
    whole = fit(module(), callbacks=[callback])
    assert whole == epochs(build(), 2)
    for path, steps in saved[:-2]:
        assert fit(module(), path) == whole[steps:], path.name


def test_the_modes_give_each_loaders_own_epochs():
    short, long = epochs(sized(4), 4), epochs(stream(10), 2)
    expected = {
        "min_size": (short[:4], long[:2] + long[5:7]),
        "max_size": (short[:2] + [None] * 3 + short[2:4] + [None] * 3, long),
        "max_size_cycle": (short[:5] + short[2:7], long),
    }
    for mode, columns in expected.items():
        model = module()
        trainer(max_epochs=2).fit(model, combined(mode, sized(4), stream(10)))
        assert model.trained == list(map(list, zip(*columns, strict=True)))


@pytest.mark.parametrize("build", [sized, stream, lambda: sized().repeat()])
def test_more_steps_go_on_from_the_end_of_a_fit(build, tmp_path):
    first, rest, run = module(), module(), trainer(max_steps=1)
    run.fit(first, build().to_torch())
    run.save_checkpoint(tmp_path / "end.ckpt")
    trainer(max_steps=3).fit(rest, build().to_torch(), ckpt_path=tmp_path / "end.ckpt")
    assert first.trained + rest.trained == [batch.tolist() for batch in islice(build(), 3)]


@pytest.mark.parametrize("fails_at", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("build", [sized, stream])
def test_a_batch_whose_step_failed_comes_again(build, fails_at, tmp_path):
    callback, saved = saver(tmp_path, ["on_exception"])
    first, rest = module(fails_at), module()
    with pytest.raises(MemoryError):
        trainer(max_epochs=2, callbacks=[callback]).fit(first, build().to_torch())
    trainer(max_epochs=2).fit(rest, build().to_torch(), ckpt_path=saved[0][0])
    assert first.trained + rest.trained == epochs(build(), 2)


def test_a_hook_may_choose_another_epoch():
    import lightning

    model, loader = module(), sized().to_torch()
    hook = lightning.pytorch.callbacks.LambdaCallback(
        on_train_epoch_start=lambda run, _: loader.set_epoch(2 + run.current_epoch)
    )
    trainer(max_epochs=2, callbacks=[hook]).fit(model, loader)
    assert model.trained == epochs(sized(), 4)[6:]


def test_the_datasets_own_state_is_what_was_trained_on():
    import lightning

    ds, states = stream(), []
    note = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: states.append(json.dumps(ds.state_dict()))
    )
    loader = ds.to_torch()
    trainer(max_steps=2, callbacks=[note]).fit(module(), loader)
    assert [json.loads(state)["position"] for state in states] == [1, 2]
    assert ds.state_dict()["position"] == 2
    loader.set_epoch(5)
    assert (ds.state_dict()["epoch"], ds.state_dict()["position"]) == (5, 0)


@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_each_evaluation_is_the_next_epoch_of_every_loader(loop):
    model, run, loaders = module(), trainer(), [sized().to_torch(), stream().to_torch()]
    for _ in range(2):
        getattr(run, loop)(model, loaders)
    first, second = epochs(sized(), 2), epochs(stream(), 2)
    assert model.evaluated == first[:3] + second[:3] + first[3:] + second[3:]


@pytest.mark.parametrize("mode", MODES)
def test_validation_in_every_mode(mode):
    model = module()
    trainer().validate(model, combined(mode, sized(4), stream(6)))
    short, long = epochs(sized(4), 2), epochs(stream(6), 1)
    last = {"min_size": [], "max_size": [[None, long[2]]], "max_size_cycle": [[short[2], long[2]]]}
    assert model.evaluated == [[short[0], long[0]], [short[1], long[1]], *last[mode]]


def test_a_sanity_check_does_not_pass_for_a_rank_that_left_its_epoch():
    model, share = module(), sized(12).distribute(rank=0, world_size=2)
    trainer(max_epochs=2).fit(model, sized().to_torch(), share.to_torch())
    expected = epochs(sized(12).distribute(rank=0, world_size=2), 2)
    assert model.evaluated == expected[:2] + expected


def test_fabric_keeps_a_loaded_state_and_a_set_epoch(tmp_path):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    first, second = fabric.setup_dataloaders(sized().to_torch(), sized().to_torch())
    seen = [*epochs(first, 1), next(iter(first)).tolist()]
    fabric.save(tmp_path / "saved.ckpt", {"data": first})
    fabric.load(tmp_path / "saved.ckpt", {"data": second})
    assert second.sampler.epoch == 1
    assert seen + epochs(second, 2) == epochs(sized(), 3)
    second.set_epoch(1)
    assert epochs(second, 1) == epochs(sized(), 2)[3:]


def test_accelerate_is_told_how_to_resume():
    import accelerate

    loader = sized().to_torch()
    assert accelerate.Accelerator(cpu=True).prepare(loader) is loader
    with pytest.raises(AttributeError, match="register_for_checkpointing"):
        accelerate.skip_first_batches(loader, 1)


def test_a_loader_can_be_sent_to_a_spawned_process():
    loader = sized().to_torch()
    trainer(max_epochs=1).fit(module(), loader)
    copy = pickle.loads(pickle.dumps(loader))
    copy.set_epoch(3)
    assert (loader.epoch, copy.sampler.epoch) == (1, 3)
    np.testing.assert_array_equal(epochs(copy, 1), epochs(sized(), 4)[9:])
