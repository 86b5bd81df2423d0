"""Scripts with a PyTorch loop or a trainer: tutorials, and mistakes beside their cures."""

import os
from pathlib import Path

import pytest

from tests.script.running import SCRIPTS, line_of, written

pytestmark = pytest.mark.slow
START = """
    import torch, torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
    torch.manual_seed(0)
    X, Y = torch.randn(600, 6), torch.randint(0, 3, (600,))
    model, line = nn.Linear(6, 3), nn.Linear(6, 1)
    rows = TensorDataset(X, Y)
    loader = DataLoader(rows, 32, shuffle=True)
"""
CLASSES = "F.cross_entropy(model(x), y)"


def loop(loss=CLASSES, before=""):
    return written(START, f"{before}\nfor x, y in loader:\n    ({loss}).backward()\n")


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("tutorials/torch_*")), ids=lambda p: p.stem)
def test_a_tutorial_gets_no_finding(with_torch, script):
    with_torch(script).assert_clean(with_model=script.stem != "torch_gan")
    assert not os.listdir()


LOSSES = {
    "nn.MSELoss()(line(x), y.float())": (
        "silent-broadcast",
        "nn.MSELoss()(line(x)[:, 0], y.float())",
    ),
    "((line(x) - y) ** 2).mean()": ("silent-broadcast", "((line(x) - y[:, None]) ** 2).mean()"),
    "(line(x) - y).abs().mean()": ("silent-broadcast", "(line(x).squeeze(1) - y).abs().mean()"),
    "F.cross_entropy(model(x).detach(), y)": ("degenerate-loss", CLASSES),
    "F.mse_loss(model(x).argmax(1).float(), y.float()).requires_grad_()": (
        "degenerate-loss",
        CLASSES,
    ),
    "F.cross_entropy(model(x), y + 1)": (
        "label-range",
        "F.cross_entropy(model(x), y, None, ignore_index=2)",
    ),
    "F.cross_entropy(model(x[:, :5]), y)": (
        "shape-mismatch",
        "F.cross_entropy(model.forward(x), y)",
    ),
    "F.cross_entropy(model(x.double()), y)": (
        "dtype-mismatch",
        "F.cross_entropy(model(x.double().float()), y)",
    ),
    "F.cross_entropy(model(x.log()), y)": (
        "non-finite",
        "F.cross_entropy(model(x.exp().log()), y)",
    ),
    "F.mse_loss(model(x), x[:, :4])": (
        "shape-mismatch",
        f"{CLASSES} + F.l1_loss(line(x), y[:, None] / 2)",
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_the_loop_does_counts(with_torch, loss):
    code, cured = LOSSES[loss]
    found = with_torch(loop(loss))
    assert found.codes == [code]
    assert "train.py:" in found.text_of(code)
    with_torch(loop(cured)).assert_clean()


def test_a_loss_that_sorts_by_its_targets(with_torch):
    cox = "(lambda risk: risk.logcumsumexp(0) - risk)(line(x)[:, 0][y.argsort()]).mean()"
    times = "loader = DataLoader(TensorDataset(X, torch.rand(600)), 32, True)"
    with_torch(loop(cox, times)).assert_clean()


def test_a_translation_with_time_first(with_torch):
    script = written(
        START,
        """
        pairs = [[torch.randint(1, 50, (n + k,)) for k in (0, 1)] for n in range(3, 12)]
        pairs += [[torch.randint(1, 50, (3 + n % 9,)) for _ in "ab"] for n in range(600)]
        def padded(rows): return [nn.utils.rnn.pad_sequence(side) for side in zip(*rows)]
        table, rnn, head = nn.Embedding(50, 4), nn.GRU(4, 4), nn.Linear(4, 50)
        for source, target in DataLoader(pairs, 8, collate_fn=padded):
            output = head(rnn(table(target[:-1]), rnn(table(source))[1])[0])
            F.cross_entropy(output.reshape(-1, 50), target[1:].reshape(-1)).backward()
        """,
    )
    with_torch(script).assert_clean()


BINARY = """loader = DataLoader(TensorDataset(X, (Y[:, None] > 0).float()), 32, True)
def by_hand(p, y): return -(y * p.log() + (1 - y) * (1 - p).log()).mean()
def focal(z, y):
    each = F.binary_cross_entropy_with_logits(z, y, reduction="none")
    return ((y - z.sigmoid()) ** 2 * each).mean()
"""
UNREDUCED = "F.cross_entropy(model(x){}, y, reduction='none').mean()"


@pytest.mark.parametrize(
    ("before", "wrong", "code", "said", "right"),
    [
        (
            BINARY,
            "by_hand(line(x).sigmoid().sigmoid(), y)",
            "wrong-activation",
            "a sigmoid is applied twice",
            ["by_hand(line(x).sigmoid(), y)", "focal(line(x), y)"],
        ),
        (
            "",
            UNREDUCED.format(".softmax(1)"),
            "wrong-activation",
            "Remove the softmax",
            [UNREDUCED.format(""), UNREDUCED.format(".softmax(1).log()")],
        ),
        (
            BINARY,
            "F.binary_cross_entropy(y, line(x).sigmoid())",
            "degenerate-loss",
            "field 1 is the first argument of binary_cross_entropy",
            ["F.binary_cross_entropy(line(x).sigmoid(), y)", "F.mse_loss(y, line(x))"],
        ),
        (
            "loader = DataLoader(TensorDataset(X, X[:, :3].sin().softmax(1)), 32, True)",
            "F.kl_div(y, model(x).log_softmax(1), reduction='batchmean')",
            "degenerate-loss",
            "Swap them",
            ["F.kl_div(y.log(), model(x).softmax(1), reduction='batchmean')"],
        ),
    ],
    ids=["sigmoid twice", "unreduced", "swapped", "swapped divergence"],
)
def test_what_comes_between_the_model_and_the_loss(with_torch, before, wrong, code, said, right):
    found = with_torch(loop(wrong, before))
    assert found.codes == [code]
    assert said in found.text_of(code)
    for loss in right:
        with_torch(loop(loss, before)).assert_clean()


LOADERS = {
    "val_loader = DataLoader(rows, 50)": "split-leak",
    "testloader = DataLoader(TensorDataset(X + 0.01, Y), 50, True)": "shuffled-test",
    "loader = DataLoader(rows, 8, sampler=WeightedRandomSampler([1, 2, 3], 600))": "unused-data",
    "Y[599] = 3; loader = DataLoader(rows, 32)": "label-range",
}


@pytest.mark.parametrize("before", LOADERS)
def test_the_loaders(with_torch, before):
    assert with_torch(loop(before=before)).codes == [LOADERS[before]]


@pytest.mark.parametrize(
    "before",
    [
        "train_eval_loader, device_loader = DataLoader(rows, 50), DataLoader(rows, 50)",
        "test_loader = DataLoader(TensorDataset(X + 1), 50)",
        "val_loader = test_loader = DataLoader(TensorDataset(X + 0.01, Y), 50)",
        "model = torch.compile(model); F.cross_entropy(model(next(iter(loader))[0]), Y[:32])",
        "import feedline as fl; fl.check(loader, model=model, loss=F.cross_entropy)",
    ],
)
def test_what_comes_before_training(with_torch, before):
    script = loop(before=before)
    found = with_torch(script)
    found.assert_clean()
    assert line_of(script, "backward") in found.err


@pytest.mark.parametrize(
    ("loader", "loss"),
    [
        ("train.to_torch()", CLASSES),
        ("train.repeat()", "F.cross_entropy(model(torch.from_numpy(x)), torch.as_tensor(y))"),
    ],
)
def test_a_loop_over_feedline(with_torch, loader, loss):
    before = "import feedline as fl; train = fl.from_arrays(X, Y).shuffle(seed=0).batch(32)\n"
    with_torch(loop(loss, f"{before}loader = {loader}")).assert_clean()
    found = with_torch(loop(loss, f"{before}loader = {loader}; validation = train.take(2)"))
    assert "ds.split(" in found.text_of("split-leak")


UNUSUAL = {
    "masked targets": (
        "T = X[:, :3] + torch.randn(600, 3); T[T > 2] = torch.nan\n"
        "loader = DataLoader(TensorDataset(X, T), 32)",
        "F.mse_loss(model(x)[~y.isnan()], y[~y.isnan()])",
    ),
    "a sigmoid that is stretched": (
        "loader = DataLoader(TensorDataset(X, 1.2 * torch.rand(600, 1)), 32)",
        "((1.2 * line(x).sigmoid() - y) ** 2).mean()",
    ),
    "the mean of a softmax": (
        "loader = DataLoader(TensorDataset(X, 2 * torch.rand(600)), 32)",
        "((model(x).softmax(1) @ torch.arange(3.0) - y) ** 2).mean()",
    ),
    "lists as items": (
        "loader = DataLoader([[(f'name {i}', [X[i], -X[i]]), Y[i]] for i in range(600)], 32)",
        "F.cross_entropy(model(x[1][0]) - model(x[1][1]), y)",
    ),
    "loss within the model": (
        "class Own(nn.Linear):\n"
        "    def forward(self, x, targets): return F.cross_entropy(super().forward(x), targets)",
        "Own(6, 3)(x, y)",
    ),
    "scaled and regularised": (
        "torch.set_default_device('cpu'); scaler = torch.amp.GradScaler('cpu')",
        f"scaler.scale({CLASSES} + sum(p.square().sum() for p in model.parameters()))",
    ),
}


@pytest.mark.parametrize(("before", "loss"), UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_loop_gets_no_finding(with_torch, before, loss):
    with_torch(loop(loss, before)).assert_clean()


@pytest.mark.parametrize("last", ["softmax", "argmax"])
def test_a_model_that_ends_differently_in_evaluation(with_torch, last):
    before = (
        "class Net(nn.Linear):\n"
        "    def forward(self, x):\n"
        f"        return super().forward(x) if self.training else super().forward(x).{last}(1)\n"
        "model, val_loader = Net(6, 3), DataLoader(TensorDataset(X + 0.01, Y), 50)"
    )
    with_torch(loop(before=before)).assert_clean(with_model=last == "softmax")


def test_a_dataset_that_fails_on_a_late_row(with_torch):
    script = loop(
        before="class Files(TensorDataset):\n"
        "    def __getitem__(self, i): return X[i], Y[i] if i < 590 else open('gone.png')\n"
        "loader = DataLoader(Files(X), 32)"
    )
    text = with_torch(script).text_of("unreadable-data")
    assert f"Reading train fails at {line_of(script, 'gone.png')}" in text
    assert "from_sequence" not in text


def test_a_last_batch_of_one_row_that_is_squeezed_away(with_torch):
    before = "loader = DataLoader(TensorDataset(X[:577], Y[:577].float() / 2), 32, True)"
    loss = "F.binary_cross_entropy_with_logits(line(x).squeeze({}), y)"
    assert "squeeze()" in with_torch(loop(loss.format(""), before)).text_of("single-row-batch")
    with_torch(loop(loss.format(1), before)).assert_clean()


def test_a_sampler_of_few_rows_is_not_blamed_on_the_labels(with_torch):
    before = "Y[:3] = 0; loader = DataLoader(rows, 8, sampler=WeightedRandomSampler([1] * 3, 600))"
    assert with_torch(loop(before=before)).codes == ["unused-data"]


def test_a_step_that_fits_one_batch_size_is_tried_on_that_batch(with_torch):
    script = loop("F.cross_entropy(model(x + torch.rand(32, 6)), y)")
    assert with_torch(script, as_json=False).out.startswith("fl.check tried the model on the first")
    found = with_torch(script)
    found.assert_clean(with_model=False)
    assert "is made for one batch size" in found.out
    twice = loop("F.cross_entropy(model(x + torch.rand(32, 6)).softmax(1), y)")
    assert with_torch(twice).codes == ["wrong-activation"]


def test_an_ignored_fault_that_ends_the_check_gives_no_assurance(with_torch):
    script = loop("F.cross_entropy(model(x).detach(), y)")
    found = with_torch(script, options=["--ignore=degenerate-loss"], as_json=False)
    assert found.out.startswith("fl.check could not check the data or the model")


def test_a_step_that_fails_is_never_reported_clean(with_torch):
    found = with_torch(loop("F.cross_entropy(model(x) * torch.rand(32, 1), torch.ones(7).long())"))
    assert "fails at train.py:" in found.text_of("model-failed")


@pytest.mark.parametrize(
    ("loss", "codes"),
    [
        ("F.cross_entropy(model(X), Y)", []),
        ("F.cross_entropy(model(X[:20]).softmax(1), Y[:20])", ["wrong-activation"]),
        ("F.cross_entropy(model(X), Y + 1)", ["label-range"]),
        ("nn.MSELoss()(line(X), Y.float())", ["silent-broadcast"]),
    ],
)
def test_without_a_loader_the_first_batch_is_tried(with_torch, loss, codes):
    found = with_torch(written(START, f"{loss}.backward()"))
    assert found.codes == codes
    assert "The data." in found.report["not_checked"]


def test_training_without_a_loader_or_targets(with_torch):
    found = with_torch(written(START, "model(X).square().mean().backward()"))
    assert (found.status, found.out) == (2, "")
    assert "came from no DataLoader" in found.err


def test_lightning(with_trainers):
    script = SCRIPTS / "tutorials/trainer_lightning.py"
    found = with_trainers(script)
    found.assert_clean()
    assert "The model takes a batch of validation." in found.report["sampled"]
    assert not os.listdir()
    leaking = written(script.read_text().replace("DataLoader(self.held", "DataLoader(self.fitted"))
    assert with_trainers(leaking).codes == ["split-leak"]


def test_lightning_with_a_validation_step_and_no_data_for_it(with_trainers):
    source = (SCRIPTS / "tutorials/trainer_lightning.py").read_text()
    assert "def val_dataloader" in source
    with_trainers(written(source.replace("def val_dataloader", "def unused"))).assert_clean()


def test_lightning_on_a_distributed_strategy(with_trainers):
    source = (SCRIPTS / "tutorials/trainer_lightning.py").read_text()
    on_loopback = "import os; os.environ.update(GLOO_SOCKET_IFNAME='lo', MASTER_ADDR='127.0.0.1')\n"
    ddp = source.replace("max_epochs=3", "max_epochs=3, accelerator='cpu', strategy='ddp'")
    found = with_trainers(written(on_loopback, ddp))
    found.assert_clean()
    assert "The rows that the loaders give to other ranks." in found.report["not_checked"]


def test_transformers(with_trainers):
    script = SCRIPTS / "tutorials/trainer_transformers.py"
    found = with_trainers(script)
    found.assert_clean()
    assert "non-finite: none in 60 rows of validation." in found.report["proved"]
    assert not list(Path("results").iterdir())
    assert with_trainers(script, "2").codes == ["label-range"]
