"""A model with its own train_step, no call and no compiled loss."""

import keras
import numpy as np
import tensorflow as tf


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = keras.layers.Dense(2), keras.layers.Dense(20, "sigmoid")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            code = self.encoder(data)
            noisy = code + tf.random.normal(tf.shape(code))
            loss = tf.reduce_mean((self.decoder(noisy) - data) ** 2) + tf.reduce_mean(code**2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


model = Autoencoder()
model.compile(optimizer="adam")
model.fit(np.random.default_rng(0).random((500, 20), "float32"), epochs=30, batch_size=128)
