"""JPEG in TFRecord shards that are sorted by class: extract, transform, load."""

import sys

import numpy as np
import tensorflow as tf

AUTO = tf.data.AUTOTUNE
rng = np.random.default_rng(0)
for shard in range(2):
    with tf.io.TFRecordWriter(f"{shard}.tfrec") as writer:
        for row in range(1000 * shard, 1000 * shard + 1000):
            example = tf.train.Example()
            jpeg = tf.io.encode_jpeg(rng.integers(0, 256, (8, 8, 3), np.uint8)).numpy()
            example.features.feature["image"].bytes_list.value.append(jpeg)
            example.features.feature["class"].int64_list.value.append(row // 100)
            writer.write(example.SerializeToString())


def decode(record):
    wanted = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "class": tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(record, wanted)
    image = tf.cast(tf.image.decode_jpeg(example["image"], channels=3), tf.float32) / 255
    return tf.reshape(image, (8, 8, 3)), example["class"]


def augment(image, label):
    return tf.image.random_flip_left_right(image), label


dataset = tf.data.TFRecordDataset(tf.io.gfile.glob("*.tfrec"), num_parallel_reads=AUTO)
dataset = dataset.map(decode, num_parallel_calls=AUTO).map(augment, num_parallel_calls=AUTO)
dataset = dataset.shuffle(2000).repeat() if "cured" in sys.argv else dataset.repeat().shuffle(277)
dataset = dataset.batch(128).prefetch(AUTO)

model = tf.keras.Sequential(
    [tf.keras.Input((8, 8, 3)), tf.keras.layers.Flatten(), tf.keras.layers.Dense(20, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(dataset, epochs=12, steps_per_epoch=None if "endless" in sys.argv else 2000 // 128)
