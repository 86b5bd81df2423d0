"""Real ranks: torchrun, Lightning's own launcher, JAX, and plain processes."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
from itertools import islice

import numpy as np
import psutil
import pytest

import feedline as fl
from tests.ops.distribution import programs

pytestmark = pytest.mark.slow

ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
}


def results(folder, *launches):
    """Runs each `(arguments, variables)` at once, and returns what each rank wrote."""
    folder.mkdir(exist_ok=True)
    with (folder / "log").open("w") as log:
        processes = [
            psutil.Popen(
                [sys.executable, *map(str, arguments)],
                env={**os.environ, **ON_LOOPBACK, **variables},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            for arguments, variables in launches
        ]
    try:
        codes = [process.wait(300) for process in processes]
    finally:
        for process in filter(psutil.Process.is_running, processes):
            for member in (*process.children(recursive=True), process):
                member.kill()
    assert not any(codes), (folder / "log").read_text()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def is_on_loopback(rank):
    addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in rank["listens on"]]
    return addresses and all(address.is_loopback for address in addresses)


@pytest.fixture(scope="module")
def trained_alone():
    model = programs.new_model()
    programs.train(model, programs.training_batches().to_torch())
    return model.requires_grad_(False)


def test_ddp_under_torchrun_ends_as_one_process_does(tmp_path, trained_alone):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += [f"--rdzv-endpoint={tmp_path}/meeting"]
    ranks = results(tmp_path, ([*torchrun, programs.__file__, "ddp", tmp_path], {}))
    x, y = programs.validation_batches().to_numpy()
    weight, bias = trained_alone.weight.numpy(), trained_alone.bias.numpy()
    loss = np.mean((x @ weight.T + bias - y) ** 2)
    assert len(ranks) == 2
    for rank in ranks:
        np.testing.assert_allclose(rank["weights"], weight, atol=1e-6)
        assert rank["loss"] == rank["resident loss"] == pytest.approx([loss, 25], rel=1e-5)
        assert "The rank comes from torch.distributed." in rank["explain"]
        refused = {name: error for name, error in rank["disagreements"].items() if error}
        assert list(refused) == ["seeds", "data", "extra epoch", "loaded on one"]
        assert "shuffle differs in its seed" in refused["seeds"]
        assert "differs in its content" in refused["data"]
        assert "at batch 0 of epoch 1" in refused["extra epoch"]
        assert "at batch 1 of epoch 0" in refused["loaded on one"]
        refused = {name: error for name, error in rank["accelerate"].items() if error}
        assert list(refused) == ["whole", "same generator"]
        assert "leave the loader out of prepare" in refused["whole"]
        assert is_on_loopback(rank)


def joined(first, second):
    return [ours + theirs for ours, theirs in zip(first, second, strict=True)]


def assert_each_row_once_in_lightning(first, second):
    for loop in ("validate", "test", "predict"):
        assert (first[loop], second[loop]) == ({loop: [0, 1, 4, 5]}, {loop: [2, 3, 6]})
    alone = programs.shuffled_rows(12)
    batches = [batch.tolist() for _ in range(3) for batch in alone]
    assert joined(first["fit"]["train"], second["fit"]["train"]) == batches[:6]
    assert sorted(first["fit"]["validate"] + second["fit"]["validate"]) == sorted([*range(7)] * 2)
    assert joined(first["resumed"]["train"], second["resumed"]["train"]) == batches[4:]
    assert joined(first["fabric"][0], second["fabric"][0]) == batches[:3]
    for rank in (first, second):
        assert "distribute()" in rank["whole"]
        assert "use_distributed_sampler=False to Trainer" in rank["whole"]
        assert rank["meant"]["train"] == [batch.tolist() for batch in programs.shuffled_rows()]
        assert "use_distributed_sampler=False to setup_dataloaders" in rank["fabric"][1]
        assert rank["fabric"][2] is None


def assert_each_row_once_in_keras(first, second):
    """Against SGD with momentum on the global batches, worked out here."""
    alone, weight, velocity = programs.keras_rows().shuffle(seed=0).batch(4), 1.0, 0.0
    batches = [batch for _ in range(2) for batch in alone]
    for x, y in batches:
        velocity = 0.5 * velocity - 0.001 * np.mean(2 * x * (weight * x - y))
        weight += velocity
    x, y = programs.keras_rows().to_numpy()
    errors = abs(weight * x - y)
    last_rows = [rows[:, 0].tolist() for rows, _ in batches[-2:]]
    assert joined(first["last rows"], second["last rows"]) == last_rows
    for number, rank in enumerate((first, second)):
        assert rank["steps"] == [list(divmod(step, 4)) for step in range(1, 9)]
        assert rank["weight"] == pytest.approx(weight, rel=1e-5)
        assert rank["val_mae"] == pytest.approx(errors[:14].mean(), rel=1e-4)
        assert rank["mae"] == pytest.approx(errors.mean(), rel=1e-4)
        own = x.reshape(4, 2, 2)[:, number].reshape(-1, 1)
        np.testing.assert_allclose(rank["predicted"], weight * own, rtol=1e-5)
        assert (len(rank["kept"]), rank["left"]) == (2, [])


def test_keras_on_two_torch_processes(tmp_path):
    command = [programs.__file__, "keras_on_torch", tmp_path]
    launches = (([*command, rank], {"KERAS_BACKEND": "torch"}) for rank in range(2))
    ranks = results(tmp_path, *launches)
    assert_each_row_once_in_keras(*ranks)
    assert any("distribute(rank=0, world_size=1)" in rank["whole"] for rank in ranks)
    assert [len(rank["meant"]) for rank in ranks] == [8, 8]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_on_two_ranks_and_resumed_on_one(tmp_path, trained_alone):
    first, second = results(tmp_path, ([programs.__file__, "lightning", tmp_path], {}))
    assert_each_row_once_in_lightning(first["rows"], second["rows"])
    np.testing.assert_allclose(first["weights"], trained_alone.weight, atol=1e-6)
    assert "built as rank 0 of 1, but this process is now rank 0 of 2" in first["built early"]
    assert "Lightning's train_dataloader()" in first["built early"]
    resumed = programs.fit_with_lightning(tmp_path / "broken", 1, resume=True)
    np.testing.assert_allclose(resumed, trained_alone.weight, atol=1e-6)


def test_two_jax_processes_get_the_global_batch(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [programs.__file__, "jax_process", tmp_path, address]
    variables = {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    ranks = results(tmp_path, *(([*command, rank], variables) for rank in range(2)))
    assert_each_row_once_in_keras(*(rank["keras"] for rank in ranks))
    for rank in ranks:
        assert rank["batches"] == [
            [x.tolist(), y.tolist()] for x, y in programs.training_batches(56)
        ]
        assert rank["padded"][1] == [[8, 9, 10, 11, 12, 13, 14, 14], [True] * 7 + [False]]
        assert rank["weighted"] == [[list(range(8)), 0.5]]
        assert "each process would bring the same rows" in rank["not distributed"]
        assert "must split the first axis" in rank["copied"]
        assert is_on_loopback(rank)


def test_from_two_to_three_to_four_ranks_on_a_cold_cache_folder(tmp_path):
    fl.write_tfrecord(fl.from_arrays({"row": np.arange(60)}), tmp_path / "rows.tfrecord")
    seen = []
    for size, steps in [(2, 3), (3, 4), (4, 6)]:
        folder = tmp_path / f"world-{size}"
        shared = {"WORLD_SIZE": str(size), "FEEDLINE_CACHE_DIR": str(folder / "cache")}
        command = [programs.__file__, "elastic", folder, steps]
        ranks = results(folder, *((command, {**shared, "RANK": str(r)}) for r in range(size)))
        assert [rank["state"] for rank in ranks] == [ranks[-1]["state"]] * size
        (tmp_path / "state.json").write_text(json.dumps(ranks[-1]["state"]))
        seen += np.concatenate([rank["parts"] for rank in ranks], axis=1).tolist()
    alone = fl.range(60).shuffle(seed=0).batch(12)
    assert seen == list(islice((batch.tolist() for _ in range(3) for batch in alone), 13))
