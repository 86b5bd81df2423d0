"""Where a rank comes from, and the ways in which ranks could come to disagree."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import feedline as fl

BATCHES = fl.range(24).batch(12)
TWO = {"rank": 0, "world_size": 2}


@pytest.fixture(autouse=True)
def launch(monkeypatch):
    """Sets a launcher's variables, in place of any that the tests were started with."""
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_SIZE", "SLURM_", "OMPI_", "PMI_", "MPI_", "TF_CONFIG")):
            monkeypatch.delenv(name)
    return lambda **names: [monkeypatch.setenv(name, str(value)) for name, value in names.items()]


SRUN = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 1, "SLURM_NTASKS": 6}


@pytest.mark.parametrize(
    ("variables", "first"),
    [
        ({}, range(12)),
        ({"RANK": 2, "WORLD_SIZE": 3}, range(8, 12)),
        (SRUN, range(2, 4)),
        ({**SRUN, "SLURM_STEP_NUM_TASKS": 2}, range(6, 12)),
        ({**SRUN, "RANK": 3, "WORLD_SIZE": 4}, range(9, 12)),
        ({**SRUN, "RANK": 0, "WORLD_SIZE": 1}, range(12)),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 6}, range(12)),
    ],
    ids=["alone", "torchrun", "srun", "a smaller step", "torchrun in srun", "sweep", "sbatch"],
)
def test_the_rank_comes_from_the_launcher(launch, variables, first):
    launch(**variables)
    assert next(iter(BATCHES.distribute())).tolist() == list(first)


SHELL = {**SRUN, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 4000, "SLURM_JOB_NAME": "zsh"}


def tf_config(job, index, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4, **SRUN}, 2, 4),
        ({"MV2_COMM_WORLD_RANK": 1, "MV2_COMM_WORLD_SIZE": 3}, 1, 3),
        ({"PMI_RANK": 1, "PMI_SIZE": 2, "RANK": 5, "WORLD_SIZE": 6}, 5, 6),
        (SHELL, 0, 1),
        ({**SHELL, "PMI_RANK": 0, "PMI_SIZE": 6}, 0, 1),
        ({**SHELL, "PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, 1, 2),
        ({**SHELL, "SLURM_STEP_ID": 1}, 0, 6),
        ({**SHELL, "SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": 4294967290}, 0, 1),
        ({**SHELL, "SLURM_JOB_NAME": "interactive"}, 0, 6),
        (tf_config("worker", 1, chief=["a"], worker=["b", "c"]), 2, 3),
        (tf_config("chief", 0, chief=["a"], worker=["b"], evaluator=["c"]), 0, 2),
        (tf_config("evaluator", 0, worker=["a", "b"], evaluator=["c"]), 0, 1),
        (tf_config("worker", 1, worker=["a", "b"], ps=["c"]), 0, 1),
        ({"TF_CONFIG": "{}", **SRUN}, 1, 6),
    ],
)
def test_mpi_tensorflow_and_slurms_shells(launch, variables, rank, size):
    launch(**variables)
    assert BATCHES.distribute().peek().tolist() == np.arange(12).reshape(size, -1)[rank].tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("arguments", "rows"), [(["-s"], 12), (["-c", "echo; read x"], 2)])
def test_a_slurm_task_is_alone_only_if_it_is_a_shell_without_a_script(launch, arguments, rows):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", *arguments], **pipes) as task:
        if arguments == ["-s"]:
            task.stdin.write(b"echo\n")
        task.stdout.readline()  # It has started.
        launch(**SHELL | {"SLURM_JOB_NAME": "trial", "SLURM_TASK_PID": task.pid})
        assert len(BATCHES.distribute().peek()) == rows


def test_jax_may_find_other_processes_without_initialize(monkeypatch):
    """As on a TPU pod, which is imitated here."""
    jax = SimpleNamespace(process_index=lambda: 1, process_count=lambda: 2)
    jax.distributed = SimpleNamespace(is_initialized=lambda: False)
    bridge = SimpleNamespace(backends_are_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    early = BATCHES.distribute()
    bridge.backends_are_initialized = lambda: True
    assert next(iter(BATCHES.distribute())).tolist() == list(range(6, 12))
    with pytest.raises(fl.PlanError, match="now rank 1 of 2"):
        next(iter(early))


def test_arguments_come_before_the_launcher(launch):
    launch(RANK=2, WORLD_SIZE=3)
    assert next(iter(BATCHES.distribute(**TWO))).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 3, "WORLD_SIZE": 3}, "found RANK=3 and WORLD_SIZE=3, but ranks are numbered"),
        ({"RANK": "x", "WORLD_SIZE": 3}, "found RANK=x"),
        ({"WORLD_SIZE": 2}, "found WORLD_SIZE=2, but no RANK"),
        ({"PMI_SIZE": 2}, "found PMI_SIZE=2, but no PMI_RANK"),
        ({"TF_CONFIG": "{"}, "cannot tell from TF_CONFIG"),
        (tf_config("worker", 2, worker=["a", "b"]), "cannot tell from TF_CONFIG"),
    ],
)
def test_unusable_variables_are_named(launch, variables, message):
    launch(**variables)
    with pytest.raises(fl.PlanError, match=message):
        BATCHES.distribute()


def test_a_dataset_built_before_the_processes_started_is_refused(launch):
    ds = BATCHES.distribute()
    launch(RANK=0, WORLD_SIZE=2)
    with pytest.raises(
        fl.PlanError, match="built as rank 0 of 1, but this process is now rank 0 of 2"
    ):
        next(iter(ds))


def shift(x, rng):
    return x + rng.integers(9)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BATCHES.distribute(rank=2, world_size=2), "numbered 0 to 1"),
        (
            lambda: BATCHES.distribute(rank=-1, world_size=2),
            "rank to be a whole number of at least 0",
        ),
        (lambda: BATCHES.distribute(rank=0, world_size=0), "world_size to be a whole number"),
        (lambda: BATCHES.distribute(rank=0), "both rank and world_size, or neither"),
        (lambda: BATCHES.distribute(remainder="keep"), "'error' or 'drop' or 'pad'"),
        (lambda: fl.range(8).distribute(), r"its input gives rows.\n  Put batch\(global_size\)"),
        (
            lambda: BATCHES.distribute(rank=0, world_size=5),
            "(?s)do not divide among 5 ranks.*try 15",
        ),
        (lambda: fl.range(9).batch(4).distribute(**TWO), "last batch of batch.*it has 1 row, "),
        (
            lambda: fl.range(9).batch(4).repeat().distribute(**TWO, remainder="drop"),
            "drop_remainder",
        ),
        (lambda: fl.range(1).batch(4).distribute(**TWO, remainder="drop"), "too few for 2 ranks"),
        (lambda: fl.range(7).batch(4).subset([1, 0]).distribute(**TWO), "it has 3 rows"),
        (lambda: BATCHES.distribute(**TWO).distribute(**TWO), "Keep one of the two"),
        (lambda: fl.range(8).shard(2, 0).batch(2).distribute(**TWO), r"follows shard\(2, 0\)"),
        (lambda: BATCHES.distribute(**TWO).filter(len), "different numbers of steps"),
        (lambda: BATCHES.distribute(**TWO).prefetch().map(abs, on_error="skip"), "Move it before"),
        (lambda: fl.range(8).shuffle().batch(2).distribute(**TWO), r"shuffle\(seed=0\)"),
        (lambda: BATCHES.distribute(**TWO).shuffle(), "precedes shuffle at .* which has no seed"),
        (lambda: BATCHES.random_map(shift).distribute(**TWO), r"random_map\(seed=0\)"),
        (lambda: fl.range(8).random_map(shift).padded_batch(2).distribute(**TWO), "has no seed"),
        (lambda: fl.mix([BATCHES, BATCHES]).distribute(**TWO), r"mix\(seed=0\)"),
    ],
)
def test_mistakes_are_refused_at_the_line_that_makes_them(build, message):
    with pytest.raises(fl.PlanError, match=message):
        build()


@pytest.mark.parametrize("remainder", ["error", "drop", "pad"])
def test_a_global_batch_smaller_than_the_world_is_refused(remainder):
    with pytest.raises(fl.PlanError, match="batches of 12 rows .* too few for 16 ranks"):
        BATCHES.distribute(rank=0, world_size=16, remainder=remainder)


def test_near_misses_are_accepted():
    assert len(fl.range(9).batch(4).take(2).shuffle(seed=0).distribute(**TWO)) == 2
    assert len(list(fl.range(8).random_map(shift).batch(4).distribute(**TWO))) == 2
    doubled = fl.range(6).batch(3).map(lambda x: np.repeat(x, 2)).distribute(**TWO)
    assert doubled.peek().tolist() == [0, 0, 1]


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_of_a_stream_stops_at_the_same_unfit_batch(rank):
    stream = fl.from_generator(lambda: range(7)).batch(4)
    batches = iter(stream.distribute(rank=rank, world_size=2))
    assert len(next(batches)) == 2
    with pytest.raises(fl.DataError, match="batch from row 4 .* 3 rows, which do not divide"):
        next(batches)


def test_fields_of_unlike_sizes_cannot_be_shared():
    ds = BATCHES.map(lambda x: (x, x[:3])).distribute(**TWO)
    with pytest.raises(fl.DataError, match=r"first axis of one size.*int64\[12\], int64\[3\]"):
        ds.peek()


@pytest.mark.parametrize(
    "ds",
    [
        fl.range(24).shuffle(seed=0).batch(4),
        BATCHES.random_map(shift, seed=0),
        fl.range(1).flat_map(lambda _: fl.range(8).shuffle(seed=0)).batch(4),
    ],
)
def test_a_look_at_one_batch_on_one_rank_is_an_error_with_its_cure(ds):
    ds = ds.distribute(**TWO)
    first = next(iter(ds))
    with pytest.raises(fl.PlanError, match=r"(?s)different epochs.*ds.peek\(\).*set_epoch"):
        next(iter(ds))
    ds.set_epoch(0)
    assert ds.peek().tolist() == next(iter(ds)).tolist() == first.tolist()


def test_ranks_agree_on_an_unseeded_shuffle_inside_flat_map():
    def rows(rank):
        ds = fl.range(2).flat_map(lambda k: fl.range(8 * k, 8 * k + 8).shuffle()).batch(4)
        return ds.distribute(rank=rank, world_size=2).to_numpy().tolist()

    assert sorted(rows(0) + rows(1)) == list(range(16))
