"""Keras programs. Run as a module, it judges those that are named, or all, on one backend."""

import sys
from functools import partial

import keras
import numpy as np
from keras import layers, losses, ops

import feedline as fl
from tests.checks.asking import assert_clean, report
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
SPARSE, ONE_HOT, BINARY = (
    f"{kind}_crossentropy" for kind in ("sparse_categorical", "categorical", "binary")
)
SPARSE_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)
BACKEND = keras.backend.backend()
# On TensorFlow, Keras hands the loss what came before the softmax.
TWICE = "warning" if BACKEND == "tensorflow" else "error"


def net(loss, *stack, shape=(6,)):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *stack] if shape else list(stack))
    model.compile("sgd", loss)
    return model


def mlp(loss, units, *activations, shape=(6,), first=()):
    last = [layers.Dense(units, activations[0]), *map(layers.Activation, activations[1:])]
    return net(loss, *first, layers.Dense(8, "relu"), *last, shape=shape)


def classifier(*first, shape=(6,)):
    return mlp(SPARSE, 3, "softmax", shape=shape, first=first)


def one_hot_table(rng):
    x, y = table(rng)
    return x, one_hot(y)


def several_labels(rng):
    return normal(rng, 320, 6), (rng.random((320, 3)) < 0.5).astype("f4")


def _ending(data, loss, units, bad, good, rng, wrong):
    return job(data(rng), model=mlp(loss, units, *(bad if wrong else good).split()))


for name, (severity, word, *program) in {
    "logits_for_sparse": ("error", '"softmax"', table, SPARSE, 3, "linear", "softmax"),
    "relu_for_one_hot": ("error", "ReLU", one_hot_table, ONE_HOT, 3, "relu", "softmax"),
    "log_softmax_for_sparse": ("error", "log-softmax", table, SPARSE, 3, "log_softmax", "softmax"),
    "sigmoids_for_one_hot": (
        "warning",
        "sum to 1",
        one_hot_table,
        ONE_HOT,
        3,
        "sigmoid",
        "softmax",
    ),
    "softmax_for_logits": (TWICE, "twice", table, SPARSE_LOGITS, 3, "softmax", "linear"),
    "two_softmaxes": ("error", "twice", table, SPARSE, 3, "softmax softmax", "softmax"),
    "sigmoid_then_softmax": ("error", "whatever", table, SPARSE, 3, "sigmoid softmax", "softmax"),
    "logit_for_binary": ("error", "from_logits=True", binary, BINARY, 1, "linear", "sigmoid"),
    "relu_for_binary": ("error", "ReLU", binary, BINARY, 1, "relu", "sigmoid"),
    "tanh_for_binary": ("error", "tanh", binary, BINARY, 1, "tanh", "sigmoid"),
    "two_sigmoids": ("error", "0.5 and 0.73", binary, BINARY, 1, "sigmoid sigmoid", "sigmoid"),
    "relu_then_sigmoid": ("error", "0.5 and 1", binary, BINARY, 1, "relu sigmoid", "sigmoid"),
    "sigmoid_for_hinge": ("warning", "sigmoid", binary, "hinge", 1, "sigmoid", "tanh"),
    "logits_for_dice": ("warning", "probabilities", several_labels, "dice", 3, "linear", "sigmoid"),
}.items():
    mistake("wrong-activation", severity, word)(partial(_ending, *program), name)

PRICES, SIGNED = partial(quantity, scale=3, shift=20), quantity
for name, (severity, word, *program) in {
    "sigmoid_for_prices": ("error", "sigmoid", PRICES, "mse", 1, "sigmoid", "linear"),
    "tanh_for_prices": ("error", "tanh", PRICES, "mae", 1, "tanh", "linear"),
    "relu_for_signed": ("error", "ReLU", SIGNED, "huber", 1, "relu", "linear"),
    "softplus_for_signed": ("error", "below 0", SIGNED, "mse", 1, "softplus", "linear"),
    "softmax_for_several": (
        "warning",
        "labels in a",
        several_labels,
        BINARY,
        3,
        "softmax",
        "sigmoid",
    ),
}.items():
    mistake("unreachable-targets", severity, word)(partial(_ending, *program), name)


@mistake("wrong-activation", "warning", "categorical cross-entropy")
def binary_loss_for_three_classes(rng, wrong):
    return job(one_hot_table(rng), model=mlp(BINARY if wrong else ONE_HOT, 3, "softmax"))


@mistake("wrong-activation", "error", "no activation or dropout after it")
def dropout_after_the_sigmoid(rng, wrong):
    model = net(BINARY, layers.Dense(1, "sigmoid"), *[layers.Dropout(0.2)] * wrong)
    return job(binary(rng), model=model)


@mistake("wrong-activation", "warning", "softplus")
def negative_rate(rng, wrong):
    return job(table(rng), model=mlp("poisson", 1, None if wrong else "softplus"))


@mistake("silent-broadcast", "error", "spreads them to (16, 5)", "return_sequences=True")
def last_step_against_every_step(rng, wrong):
    model = net(
        "mse", layers.SimpleRNN(2, return_sequences=not wrong), layers.Dense(1), shape=(5, 1)
    )
    return job(batches(normal(rng, 64, 5, 1), normal(rng, 64, 5, 1)), model=model)


@mistake("unreachable-targets", "error", "between -1 and 1")
def recurrent_layer_as_output(rng, wrong):
    model = net("mse", layers.GRU(1), *[layers.Dense(1)] * (not wrong), shape=(6, 1))
    x, y = PRICES(rng)
    return job((x[..., None], y), model=model)


@mistake("unreachable-targets", "error", "field 1['size']")
def one_of_two_heads(rng, wrong):
    (x, size), inputs = PRICES(rng), keras.Input((6,))
    outputs = {
        "size": layers.Dense(1, "sigmoid" if wrong else None)(inputs),
        "kind": layers.Dense(3, "softmax")(layers.Dense(8, "relu")(inputs)),
    }
    model = keras.Model(inputs, outputs)
    model.compile("sgd", {"size": "mse", "kind": SPARSE})
    return job((x, {"size": size, "kind": rng.integers(0, 3, 320)}), model=model)


def _quantity(loss, units, activation, rng, wrong):
    model = mlp(loss, units, activation) if wrong else mlp("mse", 1, "linear")
    return job(PRICES(rng), model=model)


for name, program in {
    "binary": (BINARY, 1, "sigmoid"),
    "one_hot": (ONE_HOT, 1, "linear"),
    "sparse": (SPARSE, 3, "softmax"),
}.items():
    register = mistake("label-range", "error", "quantity", 'loss="mse"')
    register(partial(_quantity, *program), f"quantity_under_{name}")


@mistake("label-range", "error", "y / 255")
def autoencoder_of_raw_targets(rng, wrong):
    x = pixels(rng, 320, 32)
    return job((x / 255, x if wrong else x / 255), model=mlp(BINARY, 32, "sigmoid", shape=(32,)))


@mistake("unscaled-inputs", "warning", "x / 255", "Conv2D")
def raw_images(rng, wrong):
    x = pixels(rng, 64, 8, 8, 3).astype("u1")
    model = classifier(layers.Conv2D(2, 3), layers.Flatten(), shape=(8, 8, 3))
    return job((x if wrong else x / 255, rng.integers(0, 3, 64)), model=model)


@mistake("unscaled-inputs", "warning", "scaled twice")
def scaled_before_a_model_that_scales(rng, wrong):
    model = classifier(layers.Rescaling(1 / 255), shape=(32,))
    return job((pixels(rng, 320, 32) / (255 if wrong else 1), table(rng)[1]), model=model)


@mistake("unscaled-inputs", "warning", "column 2")
def normalization_that_was_never_adapted(rng, wrong):
    x, y = table(rng)
    x[:, 2] = 2000 + 30 * x[:, 2]
    norm = layers.Normalization()
    norm.build(x.shape) if wrong else norm.adapt(x)
    return job((x, y), model=classifier(norm))


@mistake("id-range", "error", "input_dim=61")
def vocabulary_without_room_for_the_last_id(rng, wrong):
    ids = rng.integers(1, 50, (3000, 6)).astype("f4")
    ids[2718, 3] = 60
    model = classifier(layers.Embedding(50 if wrong else 61, 4), layers.Flatten())
    return job((ids, rng.integers(0, 3, 3000)), model=model)


@mistake("missing-marker", "warning", "Masking(-999)")
def padding_without_a_mask(rng, wrong):
    x, _, y = padded_steps(rng, -999)
    first = [layers.Masking(-999.0)] * (not wrong) + [layers.SimpleRNN(4)]
    return job((x, y), model=classifier(*first, shape=(10, 3)))


@mistake("rare-class", "warning", "class_weight={0: 0.502, 1: 125.0}")
def rare_class(rng, wrong):
    x, y = rare(rng)
    weights = [] if wrong else [np.where(y[:, 0], 125, 0.502)]
    return job((x, y, *weights), model=mlp(BINARY, 1, "sigmoid"))


@mistake("constant-labels", "warning", "is 0 in all 320 rows")
def argmax_over_one_column(rng, wrong):
    x, y = table(rng)
    return job((x, one_hot(y[:, None].argmax(1) if wrong else y)), model=mlp(ONE_HOT, 3, "softmax"))


@mistake("shape-mismatch", "error", "x.transpose(0, 2, 3, 1)")
def channels_first(rng, wrong):
    x = normal(rng, 64, 3, 8, 8)
    model = classifier(layers.Conv2D(2, 3), layers.Flatten(), shape=(8, 8, 3))
    return job((x if wrong else x.transpose(0, 2, 3, 1), rng.integers(0, 3, 64)), model=model)


@mistake("swapped-axes", "warning", "x.transpose(0, 2, 3, 1)")
def channels_first_in_the_model_too(rng, wrong):
    x = normal(rng, 64, 3, 16, 16)
    x = x if wrong else x.transpose(0, 2, 3, 1)
    model = classifier(layers.Conv2D(2, 3), layers.Flatten(), shape=x.shape[1:])
    return job((x, rng.integers(0, 3, 64)), model=model)


@mistake("shape-mismatch", "error", "batches of batches", "batch(4) at HERE batches what batch(16)")
def batched_twice(rng, wrong):
    train = batches(*table(rng))
    return job(train.batch(4) if wrong else train, model=classifier())


@mistake("single-row-batch", "error", "Each batch")
def batches_of_one_row(rng, wrong):
    model = classifier(layers.BatchNormalization())
    return job(batches(*table(rng, rows=321), size=1 if wrong else 16), model=model)


class Block(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.stack = [layers.Dense(units), layers.BatchNormalization()]

    def build(self, shape):
        self.scale = self.add_weight(shape=(shape[-1],), initializer="ones")

    def call(self, x):
        x = x * self.scale
        for layer in self.stack:
            x = layer(x)
        return x


class Wrapper(keras.Model):
    """Has no config, since its constructor takes layers and a function."""

    def __init__(self, base, finish):
        super().__init__()
        self.base, self.finish, self.parts = base, finish, {"block": Block(3)}

    def call(self, x):
        return self.finish(self.parts["block"](self.base(x)))


@mistake("wrong-activation", TWICE, "twice")
def softmax_within_an_unbuilt_model(rng, wrong):
    model = Wrapper(mlp(None, 4, "relu"), ops.softmax if wrong else ops.copy)
    model.compile("sgd", SPARSE_LOGITS)
    return job(table(rng), model=model)


def checking_changes_nothing():
    x, y = table(np.random.default_rng(0))
    stack = [layers.Dense(4), layers.Dropout(0.5), layers.BatchNormalization(), layers.Dense(3)]
    base = net(SPARSE_LOGITS, *stack)
    inner = [layers.Dense(4), layers.Dropout(0.5), layers.Dense(3)]
    models = [base, Wrapper(base, ops.copy), net(SPARSE_LOGITS, base, *inner, shape=None)]
    models[1].compile("sgd", SPARSE_LOGITS)
    noise = layers.Lambda(lambda x: x + keras.random.normal((1,)), output_shape=(6,))
    models.append(net(SPARSE_LOGITS, noise, layers.Dense(3)))
    keras.utils.set_random_seed(1)
    unchecked_draw = ops.convert_to_numpy(keras.random.normal((3,)))
    keras.utils.set_random_seed(1)

    def state():
        every = [layer for model in models for layer in model._flatten_layers()]
        values = [ops.convert_to_numpy(v).tolist() for layer in every for v in layer.variables]
        return values, [(one.built, len(one._inbound_nodes), "call" in vars(one)) for one in every]

    before = state()
    for model in models:
        assert (
            "The loss takes the targets of train, field 1." in report((x, y), model=model).sampled
        )
    assert state() == before
    np.testing.assert_equal(ops.convert_to_numpy(keras.random.normal((3,))), unchecked_draw)
    for model in models[1:3]:
        assert np.isfinite(model.train_on_batch(x[:5], y[:5]))


PROGRAMS["checking_changes_nothing"] = checking_changes_nothing


def a_stateful_layer_keeps_its_state():
    rng, rnn = np.random.default_rng(0), layers.SimpleRNN(2, stateful=True)
    model = net("mse", keras.Input((5, 1), batch_size=8), rnn, layers.Dense(1), shape=None)
    assert_clean((normal(rng, 64, 5, 1), normal(rng, 64, 1)), model=model)
    assert not ops.convert_to_numpy(rnn.states[0]).any()


PROGRAMS["a_stateful_layer_keeps_its_state"] = a_stateful_layer_keeps_its_state


@correct
def autoencoder(rng):
    x = pixels(rng, 320, 32) / 255
    return job((x, x), model=mlp(BINARY, 32, "sigmoid", shape=(32,)))


@correct
def soft_labels(rng):
    y = rng.dirichlet(np.ones(3), 320).astype("f4")
    return job((normal(rng, 320, 6), y), model=mlp("kl_divergence", 3, "softmax"))


@correct
def smoothed_labels_as_logits(rng):
    loss = losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
    return job(one_hot_table(rng), model=mlp(loss, 3, "linear"))


@correct
def two_softmax_units_with_a_binary_loss(rng):
    x, y = table(rng, 2)
    return job((x, one_hot(y, 2)), model=mlp(BINARY, 2, "softmax"))


@correct
def head_that_starts_at_zero(rng):
    head = layers.Dense(3, "softmax", kernel_initializer="zeros")
    return job(table(rng), model=net(SPARSE, layers.Dense(8, "relu"), head))


@correct
def sigmoid_stretched_to_the_ratings(rng):
    stack = layers.Dense(1, "sigmoid"), layers.Rescaling(4, 1)
    return job((normal(rng, 320, 6), rng.integers(1, 6, 320)), model=net("mse", *stack))


@correct
def counts_under_a_poisson_loss(rng):
    x, y = rng.poisson(20, (320, 6)), rng.poisson(0.2, 320)
    return job((x, y), model=mlp("poisson", 1, "exponential"))


@correct
def dice_of_two_softmax_classes(rng):
    x, y = table(rng, 2)
    return job((x, one_hot(y, 2)), model=mlp("dice", 2, "softmax"))


@correct
def cosine_to_positive_vectors(rng):
    return job((normal(rng, 320, 6), rng.random((320, 3))), model=mlp("cosine_similarity", 3, None))


@correct
def focal_loss_on_a_rare_class(rng):
    return job(rare(rng), model=mlp(losses.BinaryFocalCrossentropy(), 1, "sigmoid"))


@correct
def batch_norm_on_raw_columns(rng):
    x, y = table(rng)
    return job((x * [1e4, 1, 1, 1, 1, 1e-2], y), model=classifier(layers.BatchNormalization()))


@correct
def frozen_base_on_raw_pixels(rng):
    base = layers.Dense(4, "tanh", trainable=False)
    return job((pixels(rng, 320, 32), table(rng)[1]), model=classifier(base, shape=(32,)))


@correct
def hashed_ids(rng):
    first = layers.Lambda(lambda ids: ids % 64), layers.Embedding(64, 4), layers.Flatten()
    return job((rng.integers(0, 10**6, (320, 6)), table(rng)[1]), model=classifier(*first))


@correct
def ids_beside_numbers(rng):
    ids, numbers = keras.Input((1,), dtype="int32"), keras.Input((6,))
    both = layers.Concatenate()([layers.Flatten()(layers.Embedding(1000, 4)(ids)), numbers])
    model = keras.Model([ids, numbers], layers.Dense(3, "softmax")(both))
    model.compile("sgd", SPARSE)
    x, y = table(rng)
    return job(((rng.integers(0, 1000, (320, 1)), x), y), model=model)


@correct
def targets_that_the_loss_masks(rng):
    def masked(target, output):
        return ops.square(target - output) * ops.cast(target != -999, "float32")

    x, y = quantity(rng)
    return job(
        (x, np.where(x[:, :1] > 1, -999, ops.convert_to_numpy(ops.sigmoid(y)))),
        model=mlp(masked, 1, "sigmoid"),
    )


@correct
def dummy_targets_for_a_loss_in_the_model(rng):
    model = mlp(lambda _, output: ops.mean(output), 1, "softplus")
    return job((normal(rng, 320, 6), np.zeros(320)), model=model)


@correct
def softmax_in_prediction_alone(rng):
    class Served(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, x, training=False):
            return self.dense(x) if training else ops.softmax(self.dense(x))

    model = Served()
    model.compile("sgd", SPARSE_LOGITS)
    return job(table(rng), model=model)


@correct
def windows_by_batching_twice(rng):
    steps = fl.from_arrays(*table(rng, rows=640)).batch(10)
    return job(steps.shuffle(seed=0).batch(16), model=classifier(shape=(10, 6)))


@correct
def half_precision(rng):
    stack = (
        layers.Dense(8, "relu", dtype="mixed_float16"),
        layers.Dense(3, "softmax", dtype="mixed_float16"),
    )
    return job(table(rng), model=net(SPARSE, *stack))


@correct
def model_with_its_own_train_step(rng):
    class Gan(keras.Model):
        def train_step(self, data):
            raise AssertionError("a step was taken")

    return job(table(rng), model=Gan(), ignore=["unused-data"])


if __name__ == "__main__":
    for name in sys.argv[1:] or PROGRAMS:
        print(name, flush=True)
        PROGRAMS[name]()
