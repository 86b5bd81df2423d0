"""PyTorch programs, with those of Lightning and transformers."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl
from tests.checks.programs.kit import (
    Programs,
    batches,
    binary,
    job,
    normal,
    one_hot,
    padded_steps,
    pixels,
    quantity,
    rare,
    table,
)

PROGRAMS = Programs()
correct, mistake = PROGRAMS.correct, PROGRAMS.mistake
CLASSES = nn.CrossEntropyLoss()
SOFTMAX, LOG_SOFTMAX, PLAIN = partial(F.softmax, dim=1), partial(F.log_softmax, dim=1), torch.clone
PRICES = partial(quantity, scale=3, shift=20)


class Net(nn.Module):
    """Its first and last steps are functions, so that no module's name shows them."""

    def __init__(self, outputs=3, last=PLAIN, inputs=6, first=PLAIN):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.hidden = nn.Linear(16, outputs), nn.Linear(inputs, 16)
        self.first, self.last = first, last

    def forward(self, x):
        return self.last(self.head(self.hidden(self.first(x)).relu()))


class Custom(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.run = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


def classify(*parts, **options):
    return job(*parts, model=Net(**options), loss=CLASSES)


def loader(*arrays, size=16, **options):
    return DataLoader(TensorDataset(*map(torch.as_tensor, arrays)), size, True, **options)


def _ending(data, loss, units, bad, good, rng, wrong):
    return job(batches(*data(rng)), model=Net(units, bad if wrong else good), loss=loss)


def wrapped(output, target):
    return 2 * F.cross_entropy(output, target, label_smoothing=0.1)


def by_hand(output, target):
    return -output[torch.arange(len(target)), target].log().mean()


def of_logits(output, target):
    return by_hand(SOFTMAX(output), target)


def soft_table(rng):
    return normal(rng, 320, 6), rng.dirichlet(np.ones(3), 320).astype("f4")


SIGMOID, BCE_LOGITS = torch.sigmoid, F.binary_cross_entropy_with_logits
DOWN_THE_BATCH = partial(F.log_softmax, dim=0)
for name, (severity, word, *program) in {
    "softmax_twice": ("error", "softmax is applied twice", table, CLASSES, 3, SOFTMAX, PLAIN),
    "softmax_for_a_function": ("error", "twice", table, F.cross_entropy, 3, SOFTMAX, PLAIN),
    "softmax_for_a_loss_by_hand": ("warning", "softmax", table, of_logits, 3, SOFTMAX, PLAIN),
    "softmax_for_a_wrapped_loss": ("error", "twice", table, wrapped, 3, SOFTMAX, PLAIN),
    "softmax_for_soft_labels": ("error", "twice", soft_table, CLASSES, 3, SOFTMAX, PLAIN),
    "sigmoids_for_classes": ("error", "sigmoid", table, CLASSES, 3, SIGMOID, PLAIN),
    "tanh_for_classes": ("warning", "tanh", table, CLASSES, 3, torch.tanh, PLAIN),
    "sigmoid_twice": ("error", "sigmoid is applied twice", binary, BCE_LOGITS, 1, SIGMOID, PLAIN),
    "relu_as_a_logit": ("error", "ReLU", binary, nn.BCEWithLogitsLoss(), 1, F.relu, PLAIN),
    "logit_for_bce": ("error", "BCEWithLogitsLoss", binary, nn.BCELoss(), 1, PLAIN, SIGMOID),
    "logits_for_nll": ("error", "log_softmax", table, nn.NLLLoss(), 3, PLAIN, LOG_SOFTMAX),
    "softmax_for_nll": ("error", "log_softmax", table, F.nll_loss, 3, SOFTMAX, LOG_SOFTMAX),
    "softmax_for_kl": ("warning", "log_softmax", soft_table, F.kl_div, 3, SOFTMAX, LOG_SOFTMAX),
    "softmax_down_the_batch": (
        "error",
        "axis 1",
        table,
        F.nll_loss,
        3,
        DOWN_THE_BATCH,
        LOG_SOFTMAX,
    ),
    "logits_for_a_logarithm": ("warning", "probabilities", table, by_hand, 3, PLAIN, SOFTMAX),
}.items():
    mistake("wrong-activation", severity, word)(partial(_ending, *program), name)

for name, (severity, word, *program) in {
    "sigmoid_for_prices": ("error", "100%", PRICES, F.mse_loss, 1, SIGMOID, PLAIN),
    "relu_for_signed": ("error", "ReLU", quantity, nn.L1Loss(), 1, F.relu, PLAIN),
    "clamp": ("error", "0 and 10", PRICES, F.mse_loss, 1, lambda x: x.clamp(0, 10), PLAIN),
    "own_distance": ("warning", "tanh", PRICES, lambda a, b: (a - b).norm(), 1, torch.tanh, PLAIN),
}.items():
    mistake("unreachable-targets", severity, word)(partial(_ending, *program), name)


@mistake("wrong-activation", "error", "twice")
def softmax_on_a_deep_head_at_zero(rng, wrong):
    stack = [m for _ in range(12) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())]
    nn.init.zeros_((head := nn.Linear(6, 3, bias=False)).weight)
    model = nn.Sequential(*stack, head, *[nn.Softmax(1)] * wrong)
    return job(batches(*table(rng)), model=model, loss=CLASSES)


@mistake("wrong-activation", "error", "twice")
def softmax_in_one_of_two_results(rng, wrong):
    model = Custom(lambda m, x: (m.net(x), x), net=Net(3, SOFTMAX if wrong else PLAIN))
    return job(table(rng), model=model, loss=lambda both, y: CLASSES(both[0], y) + both[1].norm())


@mistake("wrong-activation", "error", "twice")
def sigmoid_for_heavily_weighted_logits(rng, wrong):
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([200.0]))
    return job(rare(rng), model=Net(1, SIGMOID if wrong else PLAIN), loss=loss)


@mistake("label-range", "error", "MSELoss")
def whole_prices_as_classes(rng, wrong):
    x, y = PRICES(rng)
    y = (10 * y).round()
    if wrong:
        return job((x, y[:, 0].astype("i8")), model=Net(1), loss=CLASSES)
    return job((x, y), model=Net(1), loss=nn.MSELoss())


@mistake("shape-mismatch", "error", "output.movedim(-1, 1)")
def classes_on_the_last_axis(rng, wrong):
    last = PLAIN if wrong else lambda output: output.movedim(-1, 1)
    return classify(batches(normal(rng, 64, 10, 6), rng.integers(0, 3, (64, 10))), last=last)


@mistake("unscaled-inputs", "warning", "x / 255", "Linear 'hidden'")
def sparse_digits(rng, wrong):
    x = pixels(rng, 320, 64) * (rng.random((320, 64)) < 0.2)
    return classify(loader(x if wrong else x / 255, table(rng)[1]), inputs=64)


@mistake("unscaled-inputs", "warning", "column 1", "(x - mean) / std")
def incomes_beside_ages(rng, wrong):
    x = np.stack([rng.integers(18, 80, 320), rng.lognormal(10, 1, 320).round()], 1).astype("f4")
    return classify((x if wrong else (x - x.mean(0)) / x.std(0), table(rng)[1]), inputs=2)


@mistake("unscaled-inputs", "warning", "the model")
def raw_pixels_for_a_function(rng, wrong):
    weights = normal(rng, 64, 3) / 8
    x = pixels(rng, 320, 64) / (1 if wrong else 255)
    return job((x, table(rng)[1]), model=lambda x: np.asarray(x) @ weights)


@mistake("unscaled-inputs", "warning", "scaled twice")
def standardised_and_divided(rng, wrong):
    x, y = table(rng)
    return classify((x / 255 if wrong else x, y))


for name, twice in {
    "pixels_divided_twice": lambda x: x / 255,
    "pixels_divided_twice_and_centred": lambda x: (x / 255 - 0.45) / 0.225,
    "centred_pixels_divided_again": lambda x: (2 * x - 1) / 255,
}.items():

    def program(rng, wrong, twice=twice):
        x = pixels(rng, 320, 16) / 255
        return classify((twice(x) if wrong else x, table(rng)[1]), inputs=16)

    mistake("unscaled-inputs", "warning", "scaled twice")(program, name)


@correct
def returns_that_are_tiny_by_nature(rng):
    return classify((0.002 * normal(rng, 320, 6), table(rng)[1]))


@correct
def concentrations_that_are_tiny_by_nature(rng):
    return classify((rng.gamma(2, 0.001, (320, 6)).astype("f4"), table(rng)[1]))


@correct
def returns_of_a_reward_that_follows_the_state(rng):
    states = normal(rng, 320, 6)
    return job((states, 1 + 0.99 * states[:, 2:3]), model=Net(1), loss=F.smooth_l1_loss)


@correct
def a_cost_for_each_step_to_the_goal(rng):
    states = rng.integers(0, 10, (320, 6)).astype("f4")
    return job((states, states[:, :1] - 9), model=Net(1), loss=F.smooth_l1_loss)


@mistake("target-leak", "warning", "column 6 is a scaled copy of")
def recorded_target_in_other_units(rng, wrong):
    x, y = PRICES(rng)
    x = np.hstack([x, (y.round(1) - 19.3) / 2.71]) if wrong else x
    return job((x, y.round(1)), model=Net(1, inputs=x.shape[1]), loss=F.mse_loss)


def _other_scale(scale, raw, rng, wrong):
    x, y = raw(rng), rng.integers(0, 3, 400)
    held = x[300:] if wrong else scale(x)[300:]
    return classify((scale(x)[:300], y[:300]), (held, y[300:]), inputs=x.shape[1])


for name, program in {
    "divided": (lambda x: x / 255, lambda rng: pixels(rng, 400, 32)),
    "centred": (lambda x: 2 * x - 1, lambda rng: pixels(rng, 400, 32) / 255),
    "standardised": (
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda rng: (
            normal(rng, 400, 4) * np.float32([0.8, 0.4, 1.7, 0.7]) + np.float32([6, 3, 4, 1])
        ),
    ),
}.items():
    register = mistake("scale-mismatch", "warning", "In validation, field 0")
    register(partial(_other_scale, *program), f"train_alone_is_{name}")


@mistake("scale-mismatch", "warning", "field 1")
def targets_of_train_alone_are_scaled(rng, wrong):
    x, y = PRICES(rng)
    scaled = (y - 20) / 3
    held = x[240:], (y if wrong else scaled)[240:]
    return job((x[:240], scaled[:240]), held, model=Net(1), loss=F.mse_loss)


@mistake("scale-mismatch", "warning", "In validation, field 0")
def readings_in_order_of_which_train_alone_is_standardised(rng, wrong):
    x = (np.cumsum(normal(rng, 400, 4), axis=0) / 20 + [9, 3, 1, 12]).round(1).astype("f4")
    scaled, y = (x - x[:300].mean(0)) / x[:300].std(0), rng.integers(0, 3, 400)
    return classify((scaled[:300], y[:300]), ((x if wrong else scaled)[300:], y[300:]), inputs=4)


def _marked(marker, every, rng, wrong):
    x, y = table(rng, rows=4000)
    x[3999::-every, 4] = marker if wrong else 0
    return classify((x, y))


for marker, every in ((-999, 20), (-9999, 4000), (99999, 3), (-200, 10), (-99.9, 50), (1e30, 99)):
    register = mistake("missing-marker", "warning", "column 4")
    register(partial(_marked, marker, every), f"marker_{marker}")


@mistake("missing-marker", "warning", "column 4")
def marker_that_was_standardised(rng, wrong):
    x, y = table(rng)
    x[::10, 4] = -999 if wrong else 0
    return classify(((x - x.mean(0)) / x.std(0), y))


@mistake("missing-marker", "warning", "field 1", "Drop those rows")
def marker_in_the_targets(rng, wrong):
    x, y = quantity(rng)
    y[::10] = -999
    kept = slice(None) if wrong else y[:, 0] != -999
    return job((x[kept], y[kept]), model=Net(1), loss=F.mse_loss)


@mistake("target-leak", "warning", "column 6 is a scaled copy of")
def target_in_cents(rng, wrong):
    x, y = PRICES(rng)
    x = np.hstack([x, y / 100]) if wrong else x
    return job((x, y), model=Net(1, inputs=x.shape[1]), loss=F.mse_loss)


@mistake("target-leak", "warning", "column 6 is a scaled copy of")
def label_numbered_from_one(rng, wrong):
    x, y = normal(rng, 320, 6), rng.integers(0, 3, 320)
    x = np.hstack([x, y[:, None] + 1], dtype="f4") if wrong else x
    return job((x, y), model=Net(3, inputs=x.shape[1]), loss=F.cross_entropy)


@mistake("target-leak", "warning", "column 6 is a scaled copy of")
def target_scaled_with_the_features(rng, wrong):
    x, y = PRICES(rng)
    x = np.hstack([x, (y - y.mean()) / y.std()]) if wrong else x
    return job((x, y), model=Net(1, inputs=x.shape[1]), loss=F.mse_loss)


@mistake("target-leak", "warning", "column 0 is equal to")
def label_as_first_column(rng, wrong):
    x, y = table(rng)
    x = np.column_stack([y, x]).astype("f4") if wrong else x
    return classify(loader(x, y), inputs=x.shape[1])


@mistake("target-leak", "warning", "[9, 0]", "End each window before")
def window_that_holds_its_target(rng, wrong):
    windows = np.lib.stride_tricks.sliding_window_view(normal(rng, 330), 11)[..., None]
    x = windows[:, 1:] if wrong else windows[:, :-1]
    model = Net(1, inputs=10, first=nn.Flatten())
    return job((x, windows[:, -1]), model=model, loss=F.mse_loss)


@mistake("target-leak", "warning", "column 6 is the first of the one-hot columns of")
def dummies_of_the_label(rng, wrong):
    x, y = table(rng)
    x = np.hstack([x, one_hot(y)[:, 1:]]) if wrong else x
    return classify((x, y), inputs=x.shape[1])


@correct
def a_feature_that_settles_one_class(rng):
    x, y = table(rng)
    return classify((np.hstack([x, one_hot(y)[:, 1:2]]), y), inputs=7)


@mistake("target-leak", "warning", "['sold']", "is equal to")
def label_left_among_named_columns(rng, wrong):
    x, y = binary(rng)
    columns = {"age": x[:, :1], "size": x[:, 1:2], "sold": y if wrong else x[:, 2:3]}
    model = Net(1, inputs=3, first=lambda named: torch.cat(list(named.values()), 1))
    return job((columns, y), model=model, loss=F.binary_cross_entropy_with_logits)


def _gaps(gap, first, rng, wrong):
    x, y = table(rng, rows=3000)
    x[::7, 2], x[-1 if wrong else 5, 4] = np.nan, gap
    return classify((x, y), first=first if wrong else lambda x: x.nan_to_num(0, 0, 0))


for name, program in {
    "left_alone": (0, PLAIN),
    "filled_but_for_infinity": (np.inf, lambda x: x.nan_to_num(0, np.inf)),
    "filled_in_one_column": (np.nan, lambda x: torch.cat([x[:, :3].nan_to_num(), x[:, 3:]], 1)),
}.items():
    mistake("non-finite", "error")(partial(_gaps, *program), f"gaps_{name}")


@mistake("non-finite", "error", "-inf")
def logits_that_are_masked_by_an_input(rng, wrong):
    x, y = table(rng)
    is_masked = (rng.random((320, 3)) < 0.3) & (wrong | (one_hot(y) == 0))
    inputs = {"x": x, "mask": np.where(is_masked, -np.inf, 0).astype("f4")}
    model = Custom(lambda m, given: m.net(given["x"]) + given["mask"], net=Net())
    return job(batches(inputs, y), model=model, loss=CLASSES)


@mistake("unreachable-targets", "error", "between -1 and 1")
def prices_straight_from_an_lstm(rng, wrong):
    torch.manual_seed(0)
    members = {"rnn": nn.LSTM(8, 1, batch_first=True), "head": PLAIN if wrong else nn.Linear(1, 1)}
    model = Custom(lambda m, x: m.head(m.rnn(x)[0][:, -1]), **members)
    return job(batches(normal(rng, 320, 5, 8), PRICES(rng)[1]), model=model, loss=F.mse_loss)


@mistake("wrong-activation", "warning", "that sum to 1", "one softmax")
def sigmoids_into_a_cross_entropy_of_ones_own(rng, wrong):
    def entropy(output, target):
        return -(target * output.clamp(1e-7, 1).log()).sum(1).mean()

    x, y = table(rng)
    model = Net(3, torch.sigmoid if wrong else SOFTMAX)
    return job(batches(x, one_hot(y)), model=model, loss=entropy)


@mistake("label-range", "error", "(y - y.min()) / (y.max() - y.min())")
def centred_pixels_as_binary_targets(rng, wrong):
    x = pixels(rng, 320, 32) / 127.5 - 1
    y = x if wrong else (x - x.min()) / (x.max() - x.min())
    return job(batches(x, y), model=Net(32, torch.sigmoid, 32), loss=F.binary_cross_entropy)


@mistake("constant-inputs", "warning", "cast to integers")
def scaled_within_an_integer_array(rng, wrong):
    x = rng.random((320, 6), "f4")
    return classify((np.floor(x) if wrong else x, table(rng)[1]))


@mistake("constant-inputs", "warning", "every batch is the same")
def generator_that_never_moves_on(rng, wrong):
    x, y = table(rng)

    def read():
        for start in range(0, 320, 16):
            rows = slice(16) if wrong else slice(start, start + 16)
            yield x[rows], y[rows]

    return classify(fl.from_generator(read))


@mistake("constant-labels", "warning", "cast to integers")
def masks_that_were_rounded_away(rng, wrong):
    masks = (rng.random((64, 8)) < 0.3).astype("f4")
    return job(
        (normal(rng, 64, 6), masks // 255 if wrong else masks), model=Net(8), loss=BCE_LOGITS
    )


@mistake("rare-class", "warning", "8 of 2,000", "pos_weight=torch.tensor(249)")
def rare_positives(rng, wrong):
    loss = BCE_LOGITS if wrong else partial(BCE_LOGITS, pos_weight=torch.tensor(249))
    return job(batches(*rare(rng)), model=Net(1), loss=loss)


@mistake("rare-class", "warning", "weight=torch.tensor([0.667, 0.672, 83.3])")
def rare_third_class(rng, wrong):
    x, is_rare = rare(rng)
    y = np.where(is_rare[:, 0], 2, np.arange(2000) % 2)
    loss = CLASSES if wrong else nn.CrossEntropyLoss(weight=torch.tensor([0.667, 0.672, 83.3]))
    return job(batches(x, y), model=Net(), loss=loss)


@mistake("id-range", "error", "Embedding 'items'", "num_embeddings=31")
def item_beyond_the_smaller_table(rng, wrong):
    ids = np.stack([rng.integers(0, 900, 3000), rng.integers(0, 30, 3000)], 1)
    ids[2718, 1] = 30
    model = Custom(
        lambda m, ids: m.users(ids[:, 0]) * m.items(ids[:, 1]),
        users=nn.Embedding(900, 3),
        items=nn.Embedding(30 if wrong else 31, 3),
    )
    return job(batches(ids, rng.integers(0, 3, 3000)), model=model, loss=CLASSES)


@mistake("id-range", "error", "the id -1", "padding")
def padded_with_minus_one(rng, wrong):
    texts = [rng.integers(1, 50, rng.integers(3, 9)) for _ in range(320)]
    rows = fl.zip(fl.from_sequence(texts), fl.from_arrays(table(rng)[1])).shuffle(seed=0)
    train = rows.padded_batch(16, padding_values=(-1 if wrong else 0, 0))
    return job(train, model=nn.EmbeddingBag(50, 3), loss=CLASSES)


@mistake("dtype-mismatch", "error", 'astype("int64")')
def ids_as_floats(rng, wrong):
    ids = rng.integers(0, 50, (320, 6)).astype("f4" if wrong else "i8")
    model = nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(24, 3))
    return job((ids, table(rng)[1]), model=model, loss=CLASSES)


@mistake("shape-mismatch", "error", "x[:, None]")
def images_without_a_channel(rng, wrong):
    x = normal(rng, 64, 8, 8)
    model = nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten())
    return job(
        batches(x if wrong else x[:, None], rng.integers(0, 3, 64)), model=model, loss=CLASSES
    )


@mistake("swapped-axes", "warning", "LSTM 'rnn'", "batch_first=True")
def lstm_across_the_batch(rng, wrong):
    model = Custom(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(3, 3, batch_first=not wrong))
    return job(batches(normal(rng, 64, 16, 3), rng.integers(0, 3, 64)), model=model)


@mistake("swapped-axes", "warning", "batch_first=True")
def attention_across_the_batch(rng, wrong):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=not wrong)
    model = Custom(lambda m, x: m.layer(x).mean(1), layer=layer)
    return job(batches(normal(rng, 64, 10, 4), rng.integers(0, 4, 64)), model=model, loss=CLASSES)


@mistake("single-row-batch", "error", "The last batch", "drop_last=True")
def last_row_of_a_loader(rng, wrong):
    train = loader(*table(rng, rows=321), drop_last=not wrong, collate_fn=collate)
    return job(train, model=nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), loss=CLASSES)


def time_first(rows):
    return [nn.utils.rnn.pad_sequence(field) for field in zip(*rows, strict=True)]


@mistake("id-range", "error", "the id 50")
def sentences_that_are_collated_with_time_first(rng, wrong):
    texts = [torch.tensor([1, *rng.integers(3, 50, size), 2]) for size in rng.integers(3, 12, 330)]
    texts[200][2] = 50 if wrong else 49
    rows = [(text, torch.randint(1, 4, text.shape)) for text in texts]
    parts = (DataLoader(part, 32, collate_fn=time_first) for part in (rows[:300], rows[300:]))
    members = {"table": nn.Embedding(50, 4), "rnn": nn.LSTM(4, 4), "head": nn.Linear(4, 4)}
    model = Custom(lambda m, x: m.head(m.rnn(m.table(x))[0]).transpose(1, 2), **members)
    return job(*parts, model=model, loss=nn.CrossEntropyLoss(ignore_index=0))


def collate(rows):
    return torch.utils.data.default_collate(rows)


@mistake("shape-mismatch", "error", "batches of batches", "batch_size=None")
def loader_over_batches(rng, wrong):
    x, y = normal(rng, 20, 16, 1, 8, 8), rng.integers(0, 3, (20, 16))
    model = nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten())
    return job(loader(x, y, size=4 if wrong else None), model=model, loss=CLASSES)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x, lengths):
        steps = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.head(self.rnn(steps)[1][0])


@mistake("label-range", "error", "holds the label 3")
def labels_after_two_inputs(rng, wrong):
    x, lengths, y = padded_steps(rng, 0)
    return job(loader(x, lengths, y + wrong), model=Packed(), loss=CLASSES)


@correct
def lengths_after_the_labels_hide_a_marker(rng):
    x, lengths, y = padded_steps(rng, -999)
    return job(loader(x, y, lengths), model=Packed(), loss=CLASSES)


@correct
def marker_replaced_in_forward(rng):
    x, y = table(rng)
    x[::10, 4] = -999
    return classify((x, y), first=lambda x: torch.where(x == -999, 0, x))


@correct
def marker_masked_after_the_first_layer(rng):
    x, _, y = padded_steps(rng, -999)
    model = Custom(lambda m, x: (m.dense(x) * (x[..., :1] != -999)).sum(1), dense=nn.Linear(3, 3))
    return job((x, y), model=model, loss=CLASSES)


@correct
def target_column_that_forward_drops(rng):
    x, y = table(rng)
    return classify((np.column_stack([x, y]).astype("f4"), y), first=lambda x: x[:, :6])


@correct
def pixels_divided_in_forward(rng):
    x = pixels(rng, 320, 32).astype("u1")
    return classify((x, table(rng)[1]), inputs=32, first=lambda x: x / 255)


@correct
def pixels_into_a_normalised_convolution(rng):
    model = nn.Sequential(nn.Conv2d(3, 3, 4), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(75, 3))
    return job(batches(pixels(rng, 65, 3, 8, 8), rng.integers(0, 3, 65)), model=model, loss=CLASSES)


@correct
def large_counts_through_a_logarithm(rng):
    x = rng.poisson(900, (320, 6)).astype("f4")
    return classify((x, table(rng)[1]), first=torch.log1p)


@correct
def word_counts(rng):
    x = np.minimum(rng.zipf(2, (320, 40)) - 1, 250).astype("f4")
    return classify((x[:240], table(rng)[1][:240]), (x[240:], table(rng)[1][240:]), inputs=40)


@correct
def shares_of_many_words(rng):
    return classify((rng.dirichlet(np.ones(900), 320).astype("f4"), table(rng)[1]), inputs=900)


@correct
def daily_returns(rng):
    x, y = quantity(rng, scale=0.01)
    return job((x / 100, y), model=Net(1), loss=F.mse_loss)


@correct
def skewed_and_sparse_columns(rng):
    x = np.column_stack(
        [
            rng.lognormal(0, 1.5, 2000),
            rng.random(2000) < 0.01,
            rng.normal(size=2000) * (rng.random(2000) < 0.1),
            np.minimum(rng.exponential(1, 2000), 3),
            np.where(rng.random(2000) < 0.2, -1, rng.random(2000)),
            rng.integers(0, 100, 2000),
        ]
    ).astype("f4")
    y = rng.integers(0, 3, 2000)
    return classify((x[:1900], y[:1900]), (x[1900:], y[1900:]))


@correct
def series_that_grows_after_train(rng):
    series = np.exp(np.linspace(0, 6, 900) + normal(rng, 900) / 50).astype("f4")
    series = (series - series[:700].mean()) / series[:700].std()
    windows = fl.from_arrays(series).windows(6, horizon=1)
    train, validation = windows.split(validation=0.2)
    return job(train.shuffle(seed=0).batch(16), validation.batch(16), model=Net(1), loss=F.mse_loss)


@correct
def line_without_noise(rng):
    x = normal(rng, 100, 1)
    return job((x, 2 * x + 1), model=nn.Linear(1, 1), loss=F.mse_loss)


@correct
def exclusive_or_many_times(rng):
    x = np.tile(np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), (50, 1))
    y = (x[:, :1] != x[:, 1:]).astype("f4")
    return job(fl.from_arrays(x, y).batch(4), model=Net(1, SIGMOID, 2), loss=nn.BCELoss())


for name, (data, loss, units, last) in {
    "log_softmax_for_cross_entropy": (table, CLASSES, 3, LOG_SOFTMAX),
    "relu_before_cross_entropy": (table, CLASSES, 3, F.relu),
    "capped_logits": (table, CLASSES, 3, lambda x: 30 * torch.tanh(x / 30)),
    "logarithm_of_a_softmax": (table, F.nll_loss, 3, lambda x: (SOFTMAX(x) + 1e-8).log()),
    "softmax_undone_by_the_loss": (table, lambda p, y: F.cross_entropy(p.log(), y), 3, SOFTMAX),
    "temperature_in_the_loss": (table, lambda x, y: F.cross_entropy(20 * x, y), 3, torch.tanh),
    "margin_loss": (table, nn.MultiMarginLoss(), 3, PLAIN),
    "clamped_probability": (binary, nn.BCELoss(), 1, lambda x: SIGMOID(x).clamp(0.01, 0.99)),
    "brier_score": (soft_table, F.mse_loss, 3, SOFTMAX),
    "soft_binary_targets": (soft_table, BCE_LOGITS, 3, PLAIN),
    "positive_output_for_prices": (PRICES, F.mse_loss, 1, F.softplus),
    "logarithm_of_a_rate": (PRICES, nn.PoissonNLLLoss(), 1, PLAIN),
    "sigmoid_stretched_in_the_loss": (PRICES, lambda p, y: F.mse_loss(40 * p, y), 1, SIGMOID),
    "distance_for_a_contrastive_loss": (
        binary,
        lambda d, y: (y * d**2 + (1 - y) * F.relu(1 - d) ** 2).mean(),
        1,
        torch.abs,
    ),
}.items():
    correct(partial(_ending, data, loss, units, None, last, wrong=False), name)


@correct
def learnt_scale_after_a_sigmoid(rng):
    scale = nn.Parameter(torch.ones(()))
    model = Custom(lambda m, x: m.scale * m.net(x), net=Net(1, SIGMOID), scale=scale)
    return job(PRICES(rng), model=model, loss=F.mse_loss)


@correct
def bounded_change_to_the_input(rng):
    x = 5 * normal(rng, 320, 6)
    model = Custom(lambda m, x: x + m.net(x), net=Net(6, torch.tanh))
    return job((x, x + np.tanh(normal(rng, 320, 6))), model=model, loss=F.mse_loss)


@correct
def score_and_box_in_one_output(rng):
    model = Custom(
        lambda m, x: torch.cat([m.box(x), m.score(x)], 1), box=Net(1), score=Net(1, SIGMOID)
    )
    x, y = PRICES(rng)
    return job((x, np.hstack([y, y > 20])), model=model, loss=F.mse_loss)


@correct
def softmax_in_evaluation_alone(rng):
    model = Custom(lambda m, x: m.net(x) if m.training else SOFTMAX(m.net(x)), net=Net())
    return job(table(rng), model=model, loss=CLASSES)


@correct
def mean_of_several_softmaxes(rng):
    model = Net(60, lambda x: x.unflatten(1, (6, 10)).softmax(2).mean(1))
    return job(table(rng), model=model, loss=by_hand)


@correct
def sparse_tags(rng):
    tags = (rng.random((2000, 20)) < np.geomspace(0.002, 0.3, 20)).astype("f4")
    return job((normal(rng, 2000, 6), tags), model=Net(20), loss=BCE_LOGITS)


@correct
def long_tail_of_classes(rng):
    return job((normal(rng, 2000, 6), rng.zipf(1.5, 2000) % 90), model=Net(90), loss=CLASSES)


@correct
def segmentation_with_a_void_label(rng):
    y = np.where(rng.random((32, 8, 8)) < 0.1, 255, rng.integers(0, 3, (32, 8, 8)))
    loss = nn.CrossEntropyLoss(ignore_index=255)
    return job((normal(rng, 32, 3, 8, 8), y), model=nn.Conv2d(3, 3, 1), loss=loss)


@correct
def void_label_within_a_wrapped_loss(rng):
    x, y = table(rng)
    return job(
        (x, np.where(x[:, 5] > 1, 255, y)),
        model=Net(),
        loss=lambda output, y: F.cross_entropy(output, y, ignore_index=255),
    )


@correct
def missing_labels_masked_after_a_binary_loss(rng):
    def masked(output, y):
        return (BCE_LOGITS(output, y, reduction="none") * (y != -1)).mean()

    y = rng.integers(-1, 2, (320, 3)).astype("f4")
    return job((normal(rng, 320, 6), y), model=Net(), loss=masked)


@correct
def unreduced_loss_that_the_loop_will_weight_and_mask(rng):
    x, y = rare(rng)
    y[::9] = -1
    return job(batches(x, y), model=Net(1), loss=nn.BCEWithLogitsLoss(reduction="none"))


@correct
def square_masks_with_as_many_classes(rng):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.LogSoftmax(1))
    rows = normal(rng, 32, 3, 8, 8), rng.integers(0, 8, (32, 8, 8))
    return job(rows, model=model, loss=lambda output, y: -output.gather(1, y[:, None]).mean())


@correct
def derivative_as_the_output(rng):
    def slope(model, x):
        return torch.autograd.grad(model.net(x.requires_grad_()).sum(), x, create_graph=True)[0]

    rows = normal(rng, 320, 6), normal(rng, 320, 6)
    return job(rows, model=Custom(slope, net=Net(1)), loss=F.mse_loss)


@correct
def hashed_ids(rng):
    model = Custom(lambda m, ids: m.bag(ids % 100), bag=nn.EmbeddingBag(100, 3))
    return job((rng.integers(0, 2**40, (320, 6)), table(rng)[1]), model=model, loss=CLASSES)


@correct
def time_first_after_a_transpose(rng):
    model = Custom(lambda m, x: m.rnn(x.transpose(0, 1))[0][-1], rnn=nn.LSTM(3, 3))
    return job(batches(normal(rng, 64, 16, 3), rng.integers(0, 3, 64)), model=model)


@correct
def frozen_batch_norm_and_a_last_row(rng):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3).eval())
    return job(batches(*table(rng, rows=321)), model=model, loss=CLASSES)


@correct
def one_hot_rows_as_inputs(rng):
    return classify((one_hot(rng.integers(0, 6, 320), 6), table(rng)[1]))


def lightning_module(step):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, number):
            loss = step(self, *batch)
            self.log("loss", loss)
            return loss

    return Module()


@mistake("wrong-activation", "error", "twice")
def softmax_in_a_training_step(rng, wrong):
    last = SOFTMAX if wrong else PLAIN
    return job(
        loader(*table(rng)), model=lightning_module(lambda m, x, y: CLASSES(last(m.net(x)), y))
    )


@mistake("label-range", "error", "field 1 holds the label 3")
def rare_label_beyond_a_training_step(rng, wrong):
    x, y = table(rng)
    y[300] = 2 + wrong
    return job(batches(x, y), model=lightning_module(lambda m, x, y: F.cross_entropy(m.net(x), y)))


@correct
def training_step_that_renumbers_its_labels(rng):
    x, y = table(rng)
    return job(loader(x, y + 1), model=lightning_module(lambda m, x, y: CLASSES(m.net(x), y - 1)))


@correct
def training_step_that_needs_its_trainer(rng):
    model = lightning_module(lambda m, x, y: m.trainer.global_step)
    return job(loader(*table(rng)), model=model, ignore=["unused-data"])


def transformer(name, config, **settings):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{config}Config")(**{**sizes, **tokens, **settings})
    return getattr(transformers, name)(config)


def bert(task, family="Bert", **settings):
    settings = {"intermediate_size": 8, "max_position_embeddings": 16, **settings}
    return transformer(f"{family}For{task}", family, **settings)


def llama(**settings):
    settings = {"intermediate_size": 8, "max_position_embeddings": 16, **settings}
    return transformer("LlamaForCausalLM", "Llama", **settings)


def texts(rng, length=12, padding=-100):
    mask = (np.arange(length) < rng.integers(6, length + 1, (96, 1))).astype("i8")
    ids = rng.integers(3, 100, (96, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, padding)}


@mistake("id-range", "error", "resize_token_embeddings(103)")
def added_tokens(rng, wrong):
    rows, model = texts(rng), llama()
    rows["input_ids"][71, 3] = rows["labels"][71, 3] = 102
    if not wrong:
        model.resize_token_embeddings(103, mean_resizing=False)
    return job(batches(rows), model=model)


@mistake("id-range", "error", "token_type_ids")
def second_segment_for_a_model_with_one(rng, wrong):
    rows = texts(rng)
    rows["token_type_ids"] = rows["attention_mask"] * (np.arange(12) > 3)
    return job(batches(rows), model=bert("MaskedLM", type_vocab_size=1 if wrong else 2))


def _one_long_text(family, most, rng, wrong):
    lengths = np.where(np.arange(96) == 71, 24 if wrong else most, rng.integers(4, 12, 96))
    ids = fl.from_sequence([rng.integers(3, 100, length) for length in lengths])
    rows = fl.zip({"input_ids": ids, "labels": fl.from_arrays(rng.integers(0, 2, 96))})
    return job(rows.padded_batch(16), model=bert("SequenceClassification", family, pad_token_id=1))


for family, most in (("Bert", 16), ("Roberta", 14)):
    register = mistake("too-long", "error", f"max_length={most}")
    register(partial(_one_long_text, family, most), f"one_long_text_for_{family}")


@mistake("too-long", "warning", "max_length=16")
def beyond_rotary_positions(rng, wrong):
    return job(batches(texts(rng, 24 if wrong else 16)), model=llama())


@mistake("label-range", "error", "num_labels=5")
def tags_beyond_the_head(rng, wrong):
    rows = texts(rng)
    rows["labels"] = np.where(rows["attention_mask"], rows["labels"] % 5, -100)
    return job(batches(rows), model=bert("TokenClassification", num_labels=3 if wrong else 5))


@mistake("label-range", "error", "Use -100")
def labels_padded_with_minus_one(rng, wrong):
    return job(batches(texts(rng, padding=-1 if wrong else -100)), model=llama())


@mistake("ignored-mask", "warning", "attention_mask")
def a_mask_under_another_name(rng, wrong):
    rows = texts(rng)
    rows["input_ids_mask" if wrong else "attention_mask"] = rows.pop("attention_mask")
    return job(batches(rows), model=llama())


@mistake("padded-labels", "warning", "holds 2 where", "with -100")
def labels_padded_with_the_end_token(rng, wrong):
    return job(batches(texts(rng, padding=2 if wrong else -100)), model=llama())


@mistake("padded-labels", "warning", "with -100")
def summaries_with_their_pad_tokens(rng, wrong):
    sizes = {"d_kv": 4, "d_ff": 8, "decoder_start_token_id": 0}
    rows = {**texts(rng), "labels": texts(rng, padding=0 if wrong else -100)["labels"]}
    return job(batches(rows), model=transformer("T5ForConditionalGeneration", "T5", **sizes))


@mistake("constant-labels", "warning", "-100")
def every_label_ignored(rng, wrong):
    rows = texts(rng)
    rows["labels"][:, : 12 if wrong else 3] = -100
    return job(batches(rows), model=llama())


@mistake("id-range", "error", "the id 100")
def packed_texts(rng, wrong):
    ids, positions = rng.integers(2, 100, (96, 12)), np.tile(np.arange(12) % 6, (96, 1))
    ids[71, 3] = 99 + wrong
    rows = {"input_ids": ids, "position_ids": positions, "labels": np.where(positions, ids, -100)}
    train = batches(rows).map(lambda batch: {**batch, "use_cache": False})
    return job(train, model=llama(pad_token_id=2))


@correct
def first_pad_token_as_the_end_of_text(rng):
    rows = texts(rng)
    rows["labels"][np.diff(rows["attention_mask"], prepend=1) < 0] = 0
    return job(batches(rows), model=llama())


@correct
def masked_words(rng):
    rows = texts(rng)
    rows["labels"][rng.random((96, 12)) > 0.15] = -100
    return job(batches(rows), model=bert("MaskedLM"))


@correct
def similarity_scores(rng):
    rows = {**texts(rng), "labels": 5 * rng.random(96, "f4")}
    return job(batches(rows), model=bert("SequenceClassification", num_labels=1))


@correct
def topics_of_a_text(rng):
    rows = {**texts(rng), "labels": (rng.random((96, 4)) < 0.4).astype("f4")}
    return job(batches(rows), model=bert("SequenceClassification", num_labels=4))


@correct
def answer_spans(rng):
    rows = {**texts(rng), "start_positions": rng.integers(0, 3, 96)}
    rows["end_positions"] = rows.pop("labels")[:, 0] % 3 + 3
    return job(batches(rows), model=bert("QuestionAnswering"))
