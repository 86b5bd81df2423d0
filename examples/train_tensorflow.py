"""TensorFlow without Keras: through tf.data, and then in a version 1 session with feed_dict."""

import numpy as np
import tensorflow as tf

import feedline as fl

x = np.random.default_rng(0).normal(size=(4000, 20)).astype(np.float32)
train, validation = fl.from_arrays(x, x[:, :3].argmax(axis=1)).split(validation=0.2)
batches = train.shuffle().batch(100)
test_x, test_y = validation.to_numpy()


def loss(weights: tf.Variable, inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, inputs @ weights))


weights, data = tf.Variable(tf.zeros((20, 3))), batches.to_tf()
for _ in range(6):
    for inputs, labels in data:
        with tf.GradientTape() as tape:
            value = loss(weights, inputs, labels)
        weights.assign_sub(0.5 * tape.gradient(value, weights))
print(f"tf.data accuracy: {((test_x @ weights.numpy()).argmax(axis=1) == test_y).mean():.1%}")

with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
    X, Y = tf.compat.v1.placeholder(tf.float32, (None, 20)), tf.compat.v1.placeholder(tf.int64)
    weights = tf.Variable(tf.zeros((20, 3)))
    train_step = tf.compat.v1.train.GradientDescentOptimizer(0.5).minimize(loss(weights, X, Y))
    sess.run(tf.compat.v1.global_variables_initializer())
    for _ in range(20):
        for x, y in batches:
            sess.run(train_step, feed_dict={X: x, Y: y})
    print(f"session accuracy: {((test_x @ sess.run(weights)).argmax(axis=1) == test_y).mean():.1%}")
