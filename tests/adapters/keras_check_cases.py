"""What `fit` checks unasked. test_keras.py runs this file once for each backend."""

import random
import re
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import feedline as fl
from feedline._adapters.keras import checks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BACKEND = keras.backend.backend()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 4)).astype("f4")
Y, LABELS = X[:, :1], np.arange(24) % 3


class Started(Exception):
    """`fit` has come as far as its first step."""


class Stop(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        raise Started


def start(model, data, **options):
    model.fit(data, verbose=0, callbacks=[Stop()], **options)


def batches(*fields):
    return fl.from_arrays(*fields).batch(8)


def compiled(model, loss):
    model.compile("sgd", loss)
    return model


def dense(units=1, loss="mse", activation=None):
    return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(units, activation)]), loss)


class Detector(keras.Model):
    def __init__(self, boxes):
        super().__init__()
        self.boxes = boxes

    def build(self, shape):
        self.dense, self.dropout = layers.Dense(self.boxes * 4), layers.Dropout(0.5)
        self.norm = layers.BatchNormalization()

    def call(self, x, training=False):
        hidden = self.dropout(self.norm(x, training=training), training=training)
        return keras.ops.reshape(self.dense(hidden), (-1, self.boxes, 4))


def two_heads(losses=None):
    a, b = keras.Input((4,), name="a"), keras.Input((1,), name="b")
    joined = layers.Concatenate()([a, b])
    outputs = [layers.Dense(3, "softmax", name="z")(joined), layers.Dense(1, name="size")(joined)]
    if losses is not None:
        outputs = dict(zip(["z", "size"], outputs, strict=True))
    model = keras.Model({"a": a, "b": b}, outputs)
    return compiled(model, losses or {"z": "sparse_categorical_crossentropy", "size": "mse"})


def embedding(size):
    stack = [layers.Embedding(size, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return compiled(keras.Sequential(stack), "mse")


def box_loss(targets, outputs):
    return keras.ops.sum(keras.ops.abs(targets - outputs), axis=(1, 2))


def test_a_detector_and_its_encoder_disagree():
    def encode(x):
        return x, np.zeros((2990, 4), "f4")

    ds = fl.from_arrays(X).map(encode).map(lambda x, y: (x / 2, y)).batch(16)
    with pytest.raises(fl.PlanError) as caught:
        start(compiled(Detector(2278), box_loss), ds.to_keras())
    assert "field 1 has size 2,990 on axis 1, where the model's output has 2,278" in str(
        caught.value
    )
    assert re.search(r"comes from map\(encode\) at keras_check_cases.py:\d+", str(caught.value))


SPARSE = "sparse_categorical_crossentropy"
CLASHES = {
    "inputs": (dense, (X[:, :3], Y), "size 3 on axis 1, where the model takes 4"),
    "spread targets": (lambda: dense(3), (X, Y), "spreads"),
    "labels from 1": (lambda: dense(3, SPARSE, "softmax"), (X, LABELS + 1), "label 3"),
    "one-hot": (lambda: dense(3, SPARSE, "softmax"), (X, np.eye(3)[LABELS]), "one-hot"),
    "a softmax of one": (lambda: dense(1, "bce", "softmax"), (X, Y > 0), "always 1"),
    "three classes as two": (lambda: dense(1, "bce", "sigmoid"), (X, LABELS), "field 1"),
    "logits": (lambda: dense(3, SPARSE), (X, LABELS), "from_logits=True"),
    "ids": (lambda: embedding(2), (np.c_[LABELS, LABELS], Y), "the id 2"),
    "no targets": (dense, (X,), "needs targets"),
    "a second head": (two_heads, ({"a": X, "b": Y}, {"z": LABELS, "size": X}), "'size'"),
}


@pytest.mark.parametrize("kind", CLASHES)
def test_a_clash_is_named_before_the_first_step(kind):
    build, fields, message = CLASHES[kind]
    with warnings.catch_warnings(), pytest.raises(fl.PlanError, match=message):  # noqa: PT012
        warnings.filterwarnings("ignore", "You are using a softmax")
        start(build(), batches(*fields).to_keras())


def test_validation_is_checked_before_training():
    def refused(validation, message):
        with pytest.raises(fl.PlanError, match=message):
            start(dense(), batches(X, Y).to_keras(), validation_data=validation)

    refused(batches(X[:, :2], Y).to_keras(), "In the validation data, field 0 has size 2")
    refused(batches(X, Y).repeat().to_keras(), "Validation would never end.*\n.*validation_steps")
    refused(batches(X, Y), r"to_keras\(\)")


def test_steps_and_ends():
    model, endless = dense(), batches(X, Y).repeat().to_keras()
    with pytest.raises(fl.PlanError, match="only 3 batches.*\n  24 is the number of rows"):
        start(model, batches(X, Y).to_keras(), steps_per_epoch=24)
    with pytest.raises(fl.PlanError, match="only 3 batches"):
        start(model, batches(X, Y).filter(lambda *_: True).to_keras(), steps_per_epoch=4)
    for method in (model.fit, model.evaluate, model.predict):
        with pytest.raises(fl.PlanError, match=r"never end: repeat\(\) at keras_check_cases"):
            method(endless, verbose=0)
    with pytest.raises(Started):
        start(dense(3), batches(X, Y).to_keras(check=False), steps_per_epoch=4)


def test_a_dataset_without_to_keras_is_told_so():
    model, ds = dense(), batches(X, Y)
    for method in (model.fit, model.evaluate, model.predict):
        with pytest.raises(fl.PlanError, match=rf"model.{method.__name__}\(.*to_keras\(\)\)"):
            method(ds)
    inputs, targets = fl.from_arrays(X), fl.from_arrays(Y)  # They have a length and take an index.
    for given in [(inputs, targets), (inputs, Y), ([inputs], Y)]:
        with pytest.raises(fl.PlanError, match=r"to_keras\(\)"):
            model.fit(*given)
    assert ds.epoch == inputs.epoch == targets.epoch == 0
    assert not hasattr(ds, "__array__")
    assert not hasattr(ds.to_keras(), "__array__")


def test_each_way_to_cut_windows_wrongly_is_named_before_the_first_step():
    both = np.lib.stride_tricks.sliding_window_view(RNG.normal(size=2000).astype("f4"), 8)

    def refused(shuffled, message):
        ds = shuffled(fl.from_arrays(both[:, :4], both[:, 4:])).batch(50)
        train, validation = ds.skip(8).cache().to_keras(), ds.take(8).cache().to_keras()
        with pytest.raises(fl.PlanError, match=message):
            start(dense(4), train, validation_data=validation)

    refused(lambda rows: rows.shuffle().repeat(3), "would trade rows")
    refused(lambda rows: rows.repeat(3), r"both cut repeat\(3\)")
    refused(lambda rows: rows.shuffle(), "overlapping windows.*\n.*gap=7")


class Autoencoder(keras.Model):
    """Its own loss takes no targets."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean((x - y_pred) ** 2)


class Penalised(Autoencoder):
    compute_loss = keras.Model.compute_loss

    def call(self, x):
        self.add_loss(keras.ops.mean(self.dense(x) ** 2))
        return x


def quantiles(targets, outputs):
    return keras.ops.mean(keras.ops.maximum(0.1 * (targets - outputs), outputs - targets), -1)


def ending_in(last):
    return compiled(keras.Sequential([keras.Input((4,)), layers.Dense(3), last]), SPARSE)


def ignoring():
    return dense(3, keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255))


CORRECT = {
    "a last axis left out": (dense, (X, Y[:, 0])),
    "doubles": (dense, (X.astype("f8"), LABELS)),
    "class numbers": (lambda: dense(3, SPARSE, "softmax"), (X, LABELS[:, None])),
    "logits": (lambda: dense(3, keras.losses.SparseCategoricalCrossentropy(True)), (X, LABELS)),
    "a softmax layer": (lambda: ending_in(layers.Softmax()), (X, LABELS)),
    "soft labels": (lambda: dense(4, "bce", "sigmoid"), (X, abs(X) / 9)),
    "an ignored label": (ignoring, (X, np.where(LABELS, LABELS, 255))),
    "weights": (lambda: dense(3, SPARSE, "softmax"), (X, LABELS, np.ones(24, "f4"))),
    "quantiles": (lambda: dense(3, quantiles), (X, Y)),
    "ids": (lambda: embedding(3), (np.c_[LABELS, LABELS], Y)),
    "two heads": (two_heads, ({"b": Y, "a": X}, {"z": LABELS, "size": Y})),
    "a head without a loss": (lambda: two_heads({"z": SPARSE}), ({"a": X, "b": Y}, {"z": LABELS})),
    "a little over 1": (lambda: dense(1, "bce", "sigmoid"), (X, (Y > 0) * 1.01)),
    "unbuilt": (lambda: compiled(Detector(5), box_loss), (X, np.zeros((24, 5, 4), "f4"))),
    "its own compute_loss": (lambda: compiled(Autoencoder(), None), (X,)),
    "add_loss": (lambda: compiled(Penalised(), None), (X,)),
}


@pytest.mark.parametrize("kind", CORRECT)
def test_a_correct_program_starts_without_a_word_or_a_trial(kind, monkeypatch):
    monkeypatch.delattr(checks, "try_batch")
    build, fields = CORRECT[kind]
    with pytest.raises(Started):
        start(build(), batches(*fields).to_keras(), validation_data=batches(*fields).to_keras())


def test_a_linear_last_layer_that_gives_probabilities_is_left_alone():
    mixing = layers.Dense(3, use_bias=False, kernel_initializer="identity", trainable=False)
    model = ending_in(layers.Softmax())
    model.add(mixing)
    with pytest.raises(Started):
        start(compiled(model, SPARSE), batches(X, LABELS).to_keras())


def test_kerass_warning_about_shuffle_is_muted_for_our_data_alone():
    model = dense()
    model.fit(batches(X, Y).to_keras(), verbose=0)
    filters = list(warnings.filters)
    model.fit(batches(X, Y).repeat().to_keras(), steps_per_epoch=2, verbose=0)
    assert warnings.filters == filters
    if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
        with pytest.raises(UserWarning, match="shuffle=True"):
            model.fit((X, Y) for _ in range(2))


@pytest.mark.parametrize("suspects", [False, True])
def test_the_checks_change_nothing(suspects, monkeypatch):
    if suspects:
        screen = checks.may_clash
        monkeypatch.setattr(checks, "may_clash", lambda *a, **k: screen(*a, **k) or True)

    def outcome(check):
        keras.utils.set_random_seed(0)
        ds = fl.from_arrays(X, np.ones((24, 5, 4), "f4")).shuffle(seed=0).batch(8)
        model = compiled(Detector(5), box_loss)
        history = model.fit(ds.to_keras(check=check), epochs=2, verbose=0).history
        variables = [keras.ops.convert_to_numpy(v).tolist() for v in model.variables]
        return variables, history, ds.state_dict(), random.random(), np.random.get_state()[2]  # noqa: NPY002

    assert outcome(True) == outcome(False)


def test_predict_warns_where_its_rows_are_not_the_users():
    model, rows = dense(), fl.from_arrays(X)
    for ds, steps, message in [
        (rows.shuffle(seed=0).batch(8), None, r"follows shuffle\(seed=0\).* not in the order"),
        (rows.batch(10, drop_remainder=True), None, "no result for the last 4 of 24 rows"),
        (rows.batch(10), 2, "the last 4 of 24 rows, given steps=2"),
        (rows.filter(np.any).batch(8, True), None, "may miss the last rows"),
    ]:
        with pytest.warns(fl.FeedlineWarning, match=message) as caught:
            model.predict(ds.to_keras(), steps=steps, verbose=0)
        assert [w.filename for w in caught if w.category is fl.FeedlineWarning] == [__file__]
    fixed = rows.shuffle(seed=0, reshuffle_each_iteration=False)
    for ds in (rows.split(test=8).test.batch(8, True), fixed.take(8).batch(8)):
        found = model.predict(ds.to_keras(), verbose=0)
        np.testing.assert_allclose(found, model.predict_on_batch(ds.to_numpy()), 1e-5)
    model.evaluate(fl.from_arrays(X, Y).shuffle().batch(8).to_keras(), verbose=0)
