"""Image folders and TFRecord shards in a real S3 server's bucket."""

import uuid

import fsspec
import pytest

import feedline as fl
from tests.ops.images.pictures import encoded, noise
from tests.storage.test_remote import options  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(options):  # noqa: F811
    store, name = fsspec.filesystem("s3", **options), uuid.uuid4().hex
    store.call_s3("create_bucket", Bucket=name)

    def put(objects):
        for key, content in objects.items():
            store.call_s3("put_object", Bucket=name, Key=key, Body=content)

    return f"s3://{name}", put, {"storage_options": options}


def test_markers_and_images_without_an_ending(bucket):
    url, put, access = bucket
    image = encoded(noise(4, 4))
    put(dict.fromkeys(["train/", "train/a/", "train/b/", "train/b/NOTES", "val/", "val/b/"], b""))
    put(dict.fromkeys(["train/a/1.png", "train/b/0042", "val/b/0043"], image))
    train = fl.read_image_folder(f"{url}/train", **access)
    assert [(row["image"], row["label"]) for row in train] == [(image, 0), (image, 1)]
    with pytest.raises(fl.PlanError, match=r"class_names=\['a', 'b'\]"):
        fl.read_image_folder(f"{url}/val", **access)


def test_shards_are_overwritten(bucket):
    url, _, access = bucket
    for count in (3, 3, 2):
        rows = [{"n": count * n} for n in range(6)]
        fl.write_tfrecord(rows, f"{url}/x/a.tfrecord", num_shards=count, overwrite=True, **access)
        assert list(fl.read_tfrecord(f"{url}/x", **access)) == rows
    with pytest.raises(fl.DataError, match="cannot write s3://"):
        fl.write_tfrecord(rows, f"{url}-absent/a.tfrecord", **access)
