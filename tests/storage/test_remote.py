"""`s3://` paths, against a server that these tests start on loopback."""

import os
import pickle
import uuid

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline._formats import ranged
from feedline._storage.listing import list_folder
from feedline.cli import main
from tests.storage.samples import FORMATS, ids_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    from moto.server import ThreadedMotoServer

    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", absent)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", absent)
        patch.setenv("no_proxy", "127.0.0.1")
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        yield {
            "key": "testing",
            "secret": "not-a-secret",
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        server.stop()


@pytest.fixture
def upload(options, tmp_path):
    store, bucket = fsspec.filesystem("s3", **options), uuid.uuid4().hex
    store.call_s3("create_bucket", Bucket=bucket)
    store.pipe(f"{bucket}/data/_SUCCESS", b"")

    def put(suffix, number, ids):
        path = tmp_path / f"{number}.{suffix}"
        FORMATS[suffix][1](path, np.array(ids))
        store.put_file(str(path), f"{bucket}/data/{path.name}")
        return f"s3://{bucket}/data"

    return put


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format(options, upload, tmp_path, cache, suffix, streaming):
    upload(suffix, 0, range(20))
    url, reader = upload(suffix, 1, range(20, 50)), FORMATS[suffix][0]

    def batches(paths, **more):
        return reader(paths, streaming=streaming, **more).shuffle(8, seed=0).batch(10)

    remote = batches(url, storage_options=options)
    assert sorted(ids_in(remote.to_numpy())) == list(range(50))
    assert ids_in(remote.to_numpy()) == ids_in(batches(tmp_path).to_numpy())
    assert bool(list(cache.iterdir())) == (not streaming)
    assert "not-a-secret" not in remote.explain() + str(remote.state_dict())

    # A state from the bucket resumes there, and on a local copy.
    rest = iter(remote)
    next(rest)
    resumed = [batches(f"{url}/*.{suffix}", storage_options=options), batches(tmp_path)]
    for dataset in resumed:
        dataset.load_state_dict(remote.state_dict())
    wanted = [ids_in(batch) for batch in rest]
    assert [[ids_in(batch) for batch in dataset] for dataset in resumed] == [wanted] * 2


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_by_ranges(options, upload, tmp_path, cache, monkeypatch, suffix):
    monkeypatch.setattr(ranged, "SMALLEST_BY_RANGES", 0)
    upload(suffix, 0, range(200))
    url, reader = upload(suffix, 1, range(200, 500)), FORMATS[suffix][0]
    remote, local = (
        rows.shuffle_chunks(1 << 20, seed=0)
        for rows in (reader(url, storage_options=options), reader(tmp_path))
    )
    assert ids_in(remote.to_numpy()) == ids_in(local.to_numpy())
    (tmp_path / f"1.{suffix}").unlink()
    upload(suffix, 1, range(201, 501))
    with pytest.raises(fl.DataError, match=f"s3://.*1.{suffix} has changed"):
        remote.to_numpy()


def test_an_object_that_is_gone_gives_the_status_and_the_code(options, upload):
    stream = fl.read_numpy(url := upload("npy", 0, [1]), streaming=True, storage_options=options)
    fsspec.filesystem("s3", **options).rm_file(f"{url}/0.npy")
    with pytest.raises(fl.DataError, match=r"answered 404 Not Found \(NoSuchKey\)"):
        stream.to_numpy()


def test_a_replaced_object_is_noticed(options, upload, cache):
    url = upload("npy", 0, [1, 2])
    assert ids_in(fl.read_numpy(url, storage_options=options).to_numpy()) == [1, 2]
    stream = pickle.loads(pickle.dumps(fl.read_numpy(url, streaming=True, storage_options=options)))
    assert ids_in(stream.to_numpy()) == [1, 2]
    upload("npy", 0, [3, 4])
    assert ids_in(fl.read_numpy(url, storage_options=options).to_numpy()) == [3, 4]
    with pytest.raises(fl.DataError, match="s3://.*0.npy has changed"):
        stream.to_numpy()


def test_the_objects_that_stand_for_folders_are_no_files(options, upload):
    url, store = upload("npy", 0, [1]), fsspec.filesystem("s3", **options)
    bucket = url.split("/")[2]
    for marker in ("data/", "data/empty/", "data/more/", "data/more_$folder$"):
        store.call_s3("put_object", Bucket=bucket, Key=marker, Body=b"")
    for paths in (url, f"{url}/", f"{url}/*", f"{url}/**"):
        assert ids_in(fl.read_numpy(paths, storage_options=options).to_numpy()) == [1]
    assert list_folder(url, "read", options).files == ["0.npy"]


def test_a_missing_object(options, upload):
    with pytest.raises(fl.PlanError, match="no file or folder 's3://"):
        fl.read_numpy(upload("npy", 0, [1]) + "/1.npy", storage_options=options)


def test_the_command_line(options, upload, capsys):
    url = upload("tar", 0, range(5))
    assert main(["inspect", url, "-o", f"storage_options={options}"]) == 0
    assert main(["verify", url, "-o", f"storage_options={options}"]) == 0
    output = capsys.readouterr().out
    assert "Read 5 rows as webdataset: no damage" in output
    assert "not-a-secret" not in output
