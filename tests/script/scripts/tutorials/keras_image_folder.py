"""Photos from a folder for each class, which the model augments and rescales itself."""

from pathlib import Path

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
for number in range(150):
    folder = Path("photos", ("daisy", "rose", "tulip")[number % 3])
    folder.mkdir(parents=True, exist_ok=True)
    picture = rng.integers(0, 256, (20, 24, 3), np.uint8)
    (folder / f"{number}.png").write_bytes(tf.io.encode_png(picture).numpy())

train, validation = tf.keras.utils.image_dataset_from_directory(
    "photos", validation_split=0.2, subset="both", seed=1, image_size=(16, 16), batch_size=16
)
train = train.cache().shuffle(100).prefetch(tf.data.AUTOTUNE)
validation = validation.cache().prefetch(tf.data.AUTOTUNE)

model = tf.keras.Sequential(
    [
        tf.keras.layers.RandomFlip("horizontal"),
        tf.keras.layers.Rescaling(1 / 255),
        tf.keras.layers.Conv2D(4, 3, activation="relu"),
        tf.keras.layers.Flatten(),
        tf.keras.layers.Dense(3),
    ]
)
model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(train, validation_data=validation, epochs=5)
