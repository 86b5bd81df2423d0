"""A plain JAX loop. Dropping the remainder keeps one shape, so the step compiles once."""

import jax
import jax.numpy as jnp
import numpy as np

import feedline as fl

x = np.random.default_rng(0).normal(size=(4000, 20)).astype(np.float32)
train, validation = fl.from_arrays(x, x[:, :3].argmax(axis=1)).split(validation=0.2)
loader = train.shuffle(seed=0).batch(64, drop_remainder=True).to_jax()


def loss(weights: jax.Array, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(inputs @ weights)[jnp.arange(len(labels)), labels].mean()


@jax.jit
def step(weights: jax.Array, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    return weights - 0.5 * jax.grad(loss)(weights, inputs, labels)


weights = jnp.zeros((20, 3))
for _ in range(4):
    for inputs, labels in loader:
        weights = step(weights, inputs, labels)

inputs, labels = validation.to_numpy()
print(f"accuracy: {((inputs @ weights).argmax(axis=1) == labels).mean():.1%}")
