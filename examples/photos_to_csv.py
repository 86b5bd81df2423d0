"""From photographs in TFRecord shards to a file of ids and classes, with test-time augmentation.

python examples/photos_to_csv.py                                  # on flowers that it draws
python examples/photos_to_csv.py "train/*.tfrec" "test/*.tfrec"   # with "image", "class", "id"
"""

import sys
import tempfile
from pathlib import Path

import keras
import pandas as pd
from photos import write_flowers

import feedline as fl


def distorted(records):
    steps = fl.image.RandomResizedCrop(32, scale=(0.6, 1.0)), fl.image.RandomFlip()
    normalize = fl.image.Normalize(mean=0.5, std=0.25)
    return records.decode_image("image").augment("image", *steps, normalize, seed=0)


def main(train, test):
    classes = len(set(train.select("class").to_numpy()["class"]))
    batches = distorted(train.shuffle(seed=0)).as_supervised("class", features="image").batch(32)
    features = keras.layers.Conv2D(16, 4, strides=4, activation="relu"), keras.layers.Flatten()
    model = keras.Sequential([*features, keras.layers.Dense(classes, "softmax")])
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    model.fit(batches.to_keras(), epochs=3, verbose=2)

    result = fl.predict(model, distorted(test).select("id", "image"), keep="id", passes=4)
    table = pd.DataFrame({"id": result["id"], "class": result["prediction"].argmax(axis=1)})
    table.to_csv("classes.csv", index=False)
    print(Path("classes.csv").read_text()[:60], f"...\nWrote {len(table)} rows to classes.csv.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        if sys.argv[1:]:
            main(*map(fl.read_tfrecord, sys.argv[1:]))
        else:
            main(*fl.read_tfrecord(write_flowers(Path(name))).split(test=0.2))
