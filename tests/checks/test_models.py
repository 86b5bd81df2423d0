"""Findings that need a model, with real Keras, PyTorch and JAX."""

import numpy as np
import pytest

import feedline as fl
from tests.checks.asking import X, Y, assert_clean, only, report, rows

pytestmark = pytest.mark.slow
FRAMEWORKS = ["keras", "torch", "jax"]
TARGET = X.sum(axis=1)


def batches(x=X, y=Y):
    return rows(x, y).shuffle(seed=0).batch(16)


def keras_model(*shape, loss=None, activation=None, inputs=6):
    import keras

    dense = keras.layers.Dense(int(np.prod(shape)), activation=activation)
    model = keras.Sequential([keras.Input((inputs,)), dense, keras.layers.Reshape(shape)])
    model.compile("sgd", loss)
    return model


def torch_model(*shape, inputs=6):
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, int(np.prod(shape))), nn.Unflatten(1, shape))


def jax_model(*shape, inputs=6):
    import jax.numpy as jnp

    weights = jnp.asarray(np.random.default_rng(0).normal(size=(inputs, int(np.prod(shape)))))
    return lambda x: (x @ weights).reshape(-1, *shape)


def jax_cross_entropy(logits, labels):
    import jax

    return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def squared(one, other):
    return ((one - other) ** 2).mean()


def setup(framework, loss, *shape, **options):
    """`model=` and `loss=`, where the loss is None, "classes", "binary" or "squared"."""
    if framework == "keras":
        names = {
            "classes": "sparse_categorical_crossentropy",
            "binary": "binary_crossentropy",
            "squared": "mse",
        }
        options["activation"] = {"classes": "softmax", "binary": "sigmoid"}.get(loss)
        return {"model": keras_model(*shape, loss=names.get(loss), **options)}
    if framework == "jax":
        losses = {"classes": jax_cross_entropy, "squared": squared}
        return {"model": jax_model(*shape, **options), "loss": losses.get(loss)}
    from torch import nn

    losses = {
        "classes": nn.CrossEntropyLoss(),
        "binary": nn.BCEWithLogitsLoss(),
        "squared": nn.MSELoss(),
    }
    return {"model": torch_model(*shape, **options), "loss": losses.get(loss)}


@pytest.mark.parametrize("loss", ["squared", None])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_detector_and_its_encoder_disagree(framework, loss):
    def encode(x, _):
        return x, np.zeros((2990, 4), np.float32)

    encoded = rows().take(64).map(encode)
    line = test_a_detector_and_its_encoder_disagree.__code__.co_firstlineno + 6
    train = encoded.map(lambda x, y: (x / 2, y)).shuffle().batch(16)
    (finding,) = report(train, ignore="unused-data", **setup(framework, loss, 2278, 4)).findings
    assert (finding.code, finding.severity) == ("shape-mismatch", "error")
    assert finding.message.startswith(
        "In train, field 1 has size 2,990 on axis 1, where the model's output has 2,278: "
        "(16, 2990, 4) against (16, 2278, 4)."
    )
    assert finding.message.endswith(f"It comes from map(encode) at test_models.py:{line}.")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_correct_models_pass(framework):
    found = assert_clean(batches(), **setup(framework, "classes", 3))
    assert "The loss takes the targets of train, field 1." in found.sampled
    assert_clean(batches(y=TARGET[:, None]), **setup(framework, "squared", 1))
    assert_clean(batches(), **setup(framework, None, 3))
    assert_clean(rows(), **setup(framework, "classes", 3))
    assert_clean((X, Y), **setup(framework, "classes", 3))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_inputs_that_the_model_cannot_take(framework):
    text = only("shape-mismatch", "error", batches(), **setup(framework, "classes", 3, inputs=7))
    assert "6" in text
    assert "7" in text


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_labels_outside_the_classes(framework):
    severity = "warning" if framework == "jax" else "error"
    assert "holds the label 3, and the model's 3 classes are 0 to 2" in only(
        "label-range", severity, batches(y=Y + 1), **setup(framework, "classes", 3)
    )
    assert "label -1" in only(
        "label-range", severity, batches(y=Y - 1), **setup(framework, "classes", 3)
    )


@pytest.mark.parametrize("framework", ["keras", "torch"])
def test_labels_that_are_fractional_or_not_binary(framework):
    assert "holds 0.5" in only(
        "label-range", "error", batches(y=Y / 2), **setup(framework, "classes", 3)
    )
    y = Y[:, None].astype("f4")
    assert "runs from 0 to 2" in only(
        "label-range", "error", batches(y=y), **setup(framework, "binary", 1)
    )
    assert_clean(batches(y=y / 2), **setup(framework, "binary", 1))


def test_an_ignored_padding_label():
    import keras
    from torch import nn

    padded = np.where(Y == 2, -100, Y)
    assert_clean(batches(y=padded), model=torch_model(2), loss=nn.CrossEntropyLoss())
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    assert_clean(batches(y=np.where(Y == 2, 255, Y)), model=keras_model(2, loss=loss))
    only(
        "label-range",
        "error",
        batches(y=np.where(Y == 1, -1, padded)),
        model=torch_model(2),
        loss=nn.CrossEntropyLoss(),
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_cross_entropy_over_one_unit(framework):
    assert "nothing can be learnt" in only(
        "degenerate-loss", "error", batches(y=Y % 2), **setup(framework, "classes", 1)
    )


@pytest.mark.filterwarnings("ignore:You are using a softmax over axis")
def test_a_softmax_over_one_unit():
    y = (Y[:, None] % 2).astype("f4")
    for loss in ("categorical_crossentropy", "binary_crossentropy"):
        only(
            "degenerate-loss",
            "error",
            batches(y=y),
            model=keras_model(1, loss=loss, activation="softmax"),
        )
    saturated = keras_model(1, loss="binary_crossentropy", activation="sigmoid")
    saturated.set_weights([np.zeros((6, 1)), np.full(1, 50.0)])
    assert_clean(batches(y=y), model=saturated)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_column_against_a_vector_is_spread(framework):
    assert "is (16,) and the output is (16, 1)" in only(
        "silent-broadcast", "error", batches(y=TARGET), **setup(framework, "squared", 1)
    )


def test_keras_aligns_a_vector_but_spreads_a_column():
    assert_clean(batches(y=TARGET), model=keras_model(1, loss="mse"))
    assert "spreads them to (16, 3)" in only(
        "silent-broadcast", "error", batches(y=TARGET[:, None]), model=keras_model(3, loss="mse")
    )


def test_a_custom_keras_loss_that_spreads():
    import keras

    class Squared(keras.Loss):
        def call(self, y_true, y_pred):
            return keras.ops.square(y_true - y_pred)

    only("silent-broadcast", "error", batches(y=TARGET), model=keras_model(1, loss=Squared()))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_custom_losses_whose_targets_have_another_shape(framework):
    def gaussian(output, y):
        return ((output[:, 0] - y) ** 2 / (1 + output[:, 1] ** 2)).mean()

    def quantiles(output, y):
        return abs(output - y).mean()

    for loss, y, units in (
        (gaussian, TARGET, 2),
        (gaussian, Y * 50, 2),
        (quantiles, TARGET[:, None], 3),
    ):
        assert_clean(batches(y=y), model=setup(framework, None, units)["model"], loss=loss)


def test_one_hot_labels_with_a_sparse_loss():
    text = only("shape-mismatch", "error", batches(y=np.eye(3)[Y]), **setup("keras", "classes", 3))
    assert "has 2 axes, where sparse_categorical_crossentropy takes 1" in text
    assert 'Use loss="categorical_crossentropy" for one-hot rows.' in text


def test_images_and_masks_may_be_validated_at_another_size():
    import torch

    def part(size, mask_size):
        rng = np.random.default_rng(size)
        masks = rng.integers(0, 2, (40, mask_size, mask_size))
        return rng.random((40, 3, size, size), np.float32), masks

    options = {"model": torch.nn.Conv2d(3, 2, 1), "loss": torch.nn.CrossEntropyLoss()}
    assert_clean(part(8, 8), part(12, 12), **options)
    assert "In validation" in only("shape-mismatch", "error", part(8, 8), part(12, 8), **options)


def test_an_output_for_each_step_against_one_label():
    import keras

    layers = [keras.Input((6, 1)), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile("adam", "binary_crossentropy")
    text = only("shape-mismatch", "error", (X[..., None], Y % 2), model=model)
    assert "has 1 axis" in text
    assert "return_sequences=False" in text


def test_dtypes():
    import keras

    classes = setup("torch", "classes", 3)
    assert "float32" in only("dtype-mismatch", "error", batches(X.astype("f8")), **classes)
    only("dtype-mismatch", "error", batches(y=Y.astype("i4")), **classes)
    assert "does not fit JAX's int32" in only(
        "dtype-mismatch", "error", batches(np.full((600, 6), 2**40)), model=jax_model(3)
    )
    ids = np.full((600, 6), 2**24 + 1)
    assert "turns 16777217 into the float32 16777216.0" in only(
        "dtype-mismatch", "error", batches(ids), model=keras_model(3)
    )
    counts = keras.Sequential([keras.Input((6,), dtype="int32"), keras.layers.Identity()])
    only("dtype-mismatch", "error", fl.from_arrays(X).batch(8), model=counts)
    assert_clean(batches(abs(X * 3).astype("u1")), model=keras_model(3))


def test_several_inputs_and_outputs():
    import keras
    from torch import nn

    inputs = {"a": keras.Input((6,), name="a"), "b": keras.Input((2,), name="b")}
    both = keras.layers.Concatenate()(list(inputs.values()))
    kind = keras.layers.Dense(3, "softmax", name="kind")
    outputs = [kind(both), keras.layers.Dense(1, name="size")(both)]
    model = keras.Model(inputs, outputs)
    model.compile("sgd", {"kind": "sparse_categorical_crossentropy", "size": "mse"})
    x = {"b": X[:, :2], "a": X}
    assert_clean(batches(x, {"size": TARGET, "kind": Y}), model=model)
    assert "field 1['kind']" in only(
        "label-range", "error", batches(x, {"size": TARGET, "kind": Y + 1}), model=model
    )
    assert "field 0['b'] has size 3" in only(
        "shape-mismatch", "error", batches({**x, "b": X[:, :3]}, Y), model=model
    )

    class Two(nn.Module):
        def forward(self, a, b):
            return a[:, :3], b[:, 0]

    losses = [nn.CrossEntropyLoss(), nn.MSELoss()]
    assert_clean(batches((X, X), (Y, TARGET)), model=Two(), loss=losses)
    only(
        "silent-broadcast", "error", batches((X, X), (Y, TARGET[:, None])), model=Two(), loss=losses
    )


def test_a_model_that_fails_is_a_finding():
    def broken(x):
        return {}["weights"]

    assert "KeyError: 'weights'" in only("model-failed", "error", batches(), model=broken)


def test_a_torch_model_is_left_as_it_was():
    import torch
    from torch import nn

    model = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    state, last = torch.get_rng_state(), model[3].weight.clone()
    assert_clean(batches(), model=model, loss=nn.CrossEntropyLoss())
    assert model.training
    assert model[0].has_uninitialized_params()
    assert (int(model[1].num_batches_tracked), model[3].weight.grad) == (0, None)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model[3].weight, last)


def test_a_keras_model_is_left_as_it_was():
    import keras

    class Always(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.norm, self.dense = keras.layers.BatchNormalization(), keras.layers.Dense(3)

        def call(self, x):
            return self.dense(self.norm(x, training=True))

    model = Always()
    assert "The model takes a batch of train." in assert_clean(batches(), model=model).sampled
    assert not model.built
    assert model.weights == []
    model(X[:4])
    before = model.get_weights()
    assert_clean(batches(), model=model)
    np.testing.assert_equal(model.get_weights(), before)


def test_other_libraries_loaders():
    import tensorflow as tf
    import torch
    from torch.utils.data import DataLoader, TensorDataset, random_split

    data = TensorDataset(torch.tensor(X), torch.tensor(np.sort(Y)))
    train, validation = random_split(data, [500, 100], torch.Generator().manual_seed(0))
    assert_clean(DataLoader(train, 20, shuffle=True), DataLoader(validation, 20))
    only("split-leak", "error", DataLoader(data, 20, shuffle=True), DataLoader(validation, 20))
    only("weak-shuffle", "warning", DataLoader(data, 20))
    generator = torch.Generator().manual_seed(0)
    state, collate = generator.get_state(), lambda rows: torch.utils.data.default_collate(rows)
    custom = DataLoader(data, 20, shuffle=True, collate_fn=collate, generator=generator)
    only("label-range", "error", custom, **setup("torch", "classes", 2))
    assert torch.equal(generator.get_state(), state)

    slices = tf.data.Dataset.from_tensor_slices((X, Y))
    assert_clean(slices.skip(100).shuffle(500).batch(20), slices.take(100).batch(20))
    only("duplicate-rows", "error", slices.batch(20), slices.take(100).batch(20))
    only("endless-epoch", "error", slices.repeat().batch(20), time_budget=0.5)


@pytest.mark.parametrize("adapter", ["to_torch", "to_jax", "to_tf", "to_keras"])
def test_an_adapter_is_checked_as_its_dataset(adapter):
    ds = batches()
    only("split-leak", "error", getattr(ds, adapter)(), rows().take(9))
    assert ds.epoch == 0


def test_channels_last_images_get_the_cure_for_torch():
    import torch

    images = X.repeat(32, axis=1).reshape(-1, 8, 8, 3)
    text = only("shape-mismatch", "error", batches(images), model=torch.nn.Conv2d(3, 4, 3))
    assert "x.permute(0, 3, 1, 2)" in text
    first = batches(images.transpose(0, 3, 1, 2))
    assert "permute" not in only("shape-mismatch", "error", first, model=torch.nn.Conv2d(1, 4, 3))


def test_a_plain_function_is_told_what_it_gets():
    import torch

    net = torch.nn.Linear(6, 3)
    for model, is_told in [
        (lambda x: net(x), True),
        (lambda x: x.permute(1, 0), True),
        (lambda x: {}["weights"], False),
    ]:
        (finding,) = report(batches(), model=model).findings
        assert ("model= gets NumPy arrays" in finding.fix) == is_told
