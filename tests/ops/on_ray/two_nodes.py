"""`on_ray` on a real cluster of two nodes. test_on_ray.py runs this in a process of its own.

The tests share the cluster, and run in order: the last ones kill a node and leave.
"""

import importlib
import os
import socket
import threading
import time
import warnings
from collections import namedtuple
from itertools import islice

import numpy as np
import psutil
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.cluster_utils import Cluster

import feedline as fl
from feedline._runtime.executors import ray_cluster, ray_worker
from feedline._runtime.executors.ray_executor import RayExecutor
from tests.contract.chains import pipelines
from tests.contract.checks import check_contract, epoch_of, plain, through_json, values

NODE = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
# By default Ray is slow to declare a node dead, and its workers give way to all other tests.
CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 3,
    "worker_niceness": 0,
}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster.private():
        cluster = Cluster()
        cluster.add_node(**NODE, no_monitor=True, include_log_monitor=False, _system_config=CONFIG)
        cluster.add_node(**NODE)
    try:
        # It is on_ray that joins, and from a background thread that then ends.
        assert list(fl.range(2).on_ray(cluster.address).prefetch()) == [0, 1]
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def submitted(monkeypatch):
    """The size of each task that is sent."""
    sizes, submit = [], RayExecutor.submit

    def counting(self, task):
        sizes.append(len(task.at))
        return submit(self, task)

    monkeypatch.setattr(RayExecutor, "submit", counting)
    return sizes


@pytest.fixture
def repeated(monkeypatch):
    """The tasks that are sent again."""
    tasks, submit = [], RayExecutor.submit

    def noting(self, task):
        tasks.extend([task] * bool(task.losses))
        return submit(self, task)

    monkeypatch.setattr(RayExecutor, "submit", noting)
    return tasks


def augmented(rows=200):
    x = np.arange(rows * 6, dtype=np.float32).reshape(rows, 2, 3)
    ds = fl.from_arrays(x, np.arange(rows)).shuffle(seed=1)
    return ds.random_map(lambda x, y, rng: {"x": x + rng.normal(), "y": y}, seed=2)


def noisy(ds):
    return ds.random_map(lambda x, rng: x * 100 + rng.integers(100), seed=5)


def a_stream(rows=14):
    return fl.from_generator(lambda: iter(range(rows)))


def test_every_service_listens_on_loopback_only():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
    assert len(sockets) >= 5
    assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard.py" in " ".join(p.cmdline()) for p in processes)


PLANS = {
    "batches": lambda on: on(augmented(21).batch(4)),
    "later steps": lambda on: on(augmented(12)).shuffle(seed=3).repeat(2).skip(1).batch(5).take(4),
    "later workers": lambda on: on(noisy(fl.range(9))).map(lambda x: x + 1, 2).batch(2).prefetch(),
    "two branches": lambda on: fl.zip(on(noisy(fl.range(6))), on(fl.range(6).shuffle(seed=0))),
    "a stream": lambda on: on(noisy(noisy(a_stream()).map(lambda x: x + 1)).batch(3)),
    "two trips": lambda on: on(noisy(noisy(a_stream(8)).take(7)).batch(3)),
    "a filter": lambda on: on(noisy(noisy(fl.range(12)).filter(lambda x: x % 3 > 0))).batch(3),
    "a buffer": lambda on: on(noisy(a_stream(5).repeat(2))).shuffle(4, seed=0),
    "chunks": lambda on: on(noisy(noisy(fl.range(20)).shuffle_chunks(64, seed=0)).batch(3)),
    "a cache": lambda on: on(noisy(noisy(fl.range(9)).cache().shuffle(seed=0)).batch(2)),
}


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_the_contract_holds_and_a_local_run_agrees(plan, submitted):
    elements = check_contract(lambda: plan(fl.Dataset.on_ray), every=4)
    assert submitted
    assert list(map(plain, elements)) == epoch_of(plan(lambda ds: ds), 1)


@settings(max_examples=40)
@given(pipelines(most_steps=5), st.integers(0, 2))
def test_random_chains_give_the_models_elements_and_the_local_states(pipeline, epoch):
    here, there = pipeline.build().map(lambda *x: x), pipeline.build().map(lambda *x: x).on_ray()
    here.set_epoch(epoch)
    there.set_epoch(epoch)
    count = 0
    for ours, theirs in zip(here, there, strict=True):
        assert plain(ours) == plain(theirs)
        assert here.state_dict() == there.state_dict()
        count += 1
    assert count == len(pipeline.model(epoch))


@pytest.mark.parametrize("source", [lambda: fl.range(40), lambda: a_stream(40)])
def test_a_state_with_drawn_seeds_moves_to_ray_and_back(source):
    def build():
        return source().shuffle(8).random_map(lambda x, rng: x + rng.normal()).batch(4)

    first, second, third = build(), build().on_ray(), build()
    whole = epoch_of(first, 3)
    assert epoch_of(second, 3) != whole, "its own seeds have been shipped, and must be replaced"
    seen = epoch_of(first, 3, 3)
    second.load_state_dict(through_json(first.state_dict()))
    seen += map(plain, islice(second, 4))
    third.load_state_dict(through_json(second.state_dict()))
    assert seen + list(map(plain, third)) == whole


def test_a_rank_sends_only_its_own_rows(submitted):
    for rank in range(2):
        expected = epoch_of(augmented(48).batch(8).distribute(rank=rank, world_size=4), 0)
        ds = augmented(48).on_ray().batch(8).distribute(rank=rank, world_size=4)
        submitted.clear()
        assert epoch_of(ds, 0) == expected
        assert sum(submitted) == 12
        ds = augmented(48).batch(8).on_ray().distribute(rank=rank, world_size=4)
        assert epoch_of(ds, 0) == expected
        ds = augmented(48).batch(8).distribute(rank=rank, world_size=4).on_ray()
        assert epoch_of(ds, 0) == expected


def test_arrays_are_shipped_once_and_shared_but_changes_are_seen(monkeypatch):
    sizes, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda parts: sizes.append(sum(map(len, parts))) or put(parts))
    x, table, scale = np.ones((64, 8192)), np.ones(1 << 18), [1]
    rows = fl.from_arrays(x).map(lambda row: (row * scale[0], table.flags.writeable))
    train, validation = (part.batch(8).on_ray() for part in rows.split(validation=0.25))
    for ds in (train, validation, train, validation):
        for batch, worker_has_a_copy in ds:
            assert batch.flags.writeable
            assert not worker_has_a_copy.any()
    assert x.nbytes + table.nbytes < sum(sizes) < x.nbytes + table.nbytes + 100_000
    shipped = len(sizes)
    list(train)
    assert len(sizes) == shipped

    scale[0] = 2
    assert (train.to_numpy()[0] == 2).all()
    assert sum(sizes[shipped:]) < 100_000
    x *= 3
    assert (train.to_numpy()[0] == 6).all()


@pytest.mark.parametrize("source", [fl.range(10**9), a_stream(10**9)], ids=["indexed", "stream"])
def test_what_is_in_flight_is_bounded(source, submitted, monkeypatch):
    monkeypatch.setenv("FEEDLINE_IN_FLIGHT_BYTES", str(2 << 20))
    rows = iter(source.map(lambda x: np.zeros(100_000, np.uint8)).on_ray())
    for taken in range(1, 100):
        next(rows)
        assert sum(submitted) - taken <= 21
    assert sum(submitted) > 100, "it works ahead"
    rows.close()

    submitted.clear()
    next(iter(source.map(lambda x: x).on_ray(max_tasks=1)))
    assert len(submitted) == 2


@pytest.mark.parametrize("source", [fl.range(50), a_stream(50)], ids=["indexed", "stream"])
def test_an_exception_keeps_its_type_and_traceback_gains_its_row_and_comes_in_order(source):
    class Refused(Exception):
        def __init__(self, what, why):
            super().__init__(f"{what}: {why}")
            self.lock = threading.Lock()

    def fussy(x):
        if x == 37:
            raise Refused(x, "no")
        return x

    seen = []
    with pytest.raises(Refused, match="37: no") as caught:
        seen.extend(source.map(fussy).batch(5).on_ray())
    assert np.concatenate(seen).tolist() == list(range(35))
    assert 'raise Refused(x, "no")' in str(caught.value.__cause__)
    with pytest.raises(Refused) as here:
        list(source.map(fussy).batch(5))
    assert "37" in caught.value.__notes__[0].partition(", on ")[2]
    assert [n.partition(", on ")[2] for n in caught.value.__notes__] == [
        n.partition(", on ")[2] for n in here.value.__notes__
    ]
    assert len(list(source.map(fussy).on_ray().take(37))) == 37


@pytest.mark.parametrize("source", [fl.range(30), a_stream(30)], ids=["indexed", "stream"])
def test_skipped_rows_are_counted(source, submitted):
    ds = source.map(lambda x: 60 // int(x % 5), on_error="skip").batch(4).on_ray()
    with pytest.warns(fl.FeedlineWarning, match="skipped 6 .*ZeroDivisionError.* 0 of "):
        assert np.concatenate(list(ds)).tolist() == [60, 30, 20, 15] * 6
    assert (ds.skipped, sum(submitted)) == (6, 30)


@pytest.mark.parametrize("source", [fl.range(9), a_stream(9)], ids=["indexed", "stream"])
def test_a_filters_predicate_runs_there_on_a_copy_and_fails_as_it_does_here(source):
    driver = os.getpid()

    def odd_and_elsewhere(x):
        x += 1
        return x[0] % 2 == 0 and os.getpid() != driver

    ds = source.map(lambda x: np.array([x])).filter(odd_and_elsewhere).on_ray()
    assert ds.to_numpy().ravel().tolist() == [1, 3, 5, 7]
    with pytest.raises(ZeroDivisionError, match="Raised in filter.* 4 of "):
        list(source.filter(lambda x: 1 / int(x - 4) > 0).on_ray())
    with pytest.raises(fl.DataError, match=r"filter\(<lambda>\).*one True or False"):
        list(source.filter(lambda x: np.ones(2)).on_ray())


def test_a_row_that_failed_before_it_was_sent_fails_in_its_place():
    seen = []
    ds = a_stream(40).map(lambda x: x + 0 // int(x - 25)).take(30).map(lambda x: 2 * x).on_ray()
    with pytest.raises(ZeroDivisionError):
        seen.extend(ds)
    assert seen == list(range(0, 50, 2))


def test_workers_run_the_code_that_the_driver_has_imported(tmp_path, monkeypatch):
    def write(factor):
        (tmp_path / "edited.py").write_text(f"def scale(x):\n    return {factor} * x\n")

    def scaled():
        return fl.range(1, 41).map(module.scale).on_ray().to_numpy().tolist()

    monkeypatch.syspath_prepend(tmp_path)
    write(2)
    module = importlib.import_module("edited")
    assert scaled() == list(range(2, 81, 2))
    write(10)
    importlib.reload(module)
    assert scaled() == list(range(10, 401, 10))
    write(100)
    importlib.reload(module)
    ray_worker.version_of(module)
    write(1000)
    with pytest.raises(fl.PlanError, match="edited.py there is not the code that the driver has"):
        scaled()


def test_classes_come_back_as_themselves():
    Pair = namedtuple("Pair", "a b")
    assert type(next(iter(fl.range(3).map(lambda x: Pair(x, x)).batch(2).on_ray()))) is Pair


def test_what_does_not_pickle_is_named():
    lock = threading.Lock()
    with pytest.raises(fl.PlanError, match="cannot pickle the steps before it.*lock"):
        list(fl.range(3).map(lambda x: lock and x).on_ray())
    with pytest.raises(fl.DataError, match=r"result for row 2 of range.* cannot be pickled"):
        list(fl.range(3).map(lambda x: threading.Lock() if x == 2 else x).on_ray())


def test_workers_draw_distinct_numbers_and_have_the_drivers_settings(tmp_path, monkeypatch):
    (tmp_path / "noise.py").write_text(
        "import os, time, numpy as np\n"
        "np.random.seed(0)\n"
        "RNG, SCALE = np.random.default_rng(0), 1\n"
        "def draw(_):\n"
        "    time.sleep(0.01)\n"
        "    return RNG.random(), np.random.rand(), SCALE, os.getenv('NOISE_KIND', 'none')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    noise, rng = importlib.import_module("noise"), np.random.default_rng(1)
    ds, draws = fl.range(30).map(lambda x: (rng.random(), *noise.draw(x))).on_ray(), []
    for noise.SCALE, kind in [(2, "pink"), (3, "white"), (1, "none")]:
        monkeypatch.setenv("NOISE_KIND", kind)
        if kind == "none":
            monkeypatch.delenv("NOISE_KIND")
        *numbers, scales, kinds = ds.to_numpy()
        assert (set(scales), set(kinds)) == ({noise.SCALE}, {kind})
        draws += np.concatenate(numbers).tolist()
    assert len(set(draws)) == 270
    monkeypatch.setenv("NOISE_KIND", "pink")
    declared = {"runtime_env": {"env_vars": {"NOISE_KIND": "brown"}}}
    assert next(iter(fl.range(1).map(noise.draw).on_ray(task_options=declared)))[3] == "brown"


def test_labels_limit_the_nodes(cluster):
    def where(_):
        import ray

        return ray.get_runtime_context().get_node_id()

    def nodes(condition):
        options = {"label_selector": {"ray.io/node-id": condition}}
        return set(fl.range(9).map(where).on_ray(task_options=options, timeout=0.5))

    head, second = cluster.head_node.node_id, next(iter(cluster.worker_nodes)).node_id
    assert nodes(f"in({head})") == {head}
    assert nodes(f"!{head}") == {second}
    with pytest.raises(fl.FeedlineError, match="waited 0.5 s for a node with 1 CPU, the labels"):
        nodes(f"!in({head},{second})")


def test_in_a_placement_group_as_a_tune_trial_is():
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    @ray.remote
    class Trial:
        def run(self, **options):
            return fl.range(4).map(abs).on_ray(task_options=options, timeout=1).to_numpy().tolist()

    def trial(cores, **options):
        groups = [ray.util.placement_group([{"CPU": 1}] * count) for count in cores]
        ray.get([group.ready() for group in groups], timeout=100)
        within = PlacementGroupSchedulingStrategy(groups[0], 0, True)
        try:
            actor = Trial.options(num_cpus=1, scheduling_strategy=within).remote()
            return ray.get(actor.run.remote(**options), timeout=100)
        finally:
            for group in groups:
                ray.util.remove_placement_group(group)

    assert trial([1]) == trial([2]) == trial([1, 1], num_cpus=0) == [0, 1, 2, 3]
    with pytest.raises(fl.FeedlineError, match="(?s)outside its placement groups.*'num_cpus': 0"):
        trial([1, 1])


def test_a_cache_on_disk_serves_with_and_without_it(tmp_path, submitted):
    rows = fl.range(8).map(lambda x: x * 2)
    filled = rows.cache(tmp_path).to_numpy().tolist()
    assert rows.on_ray().cache(tmp_path).to_numpy().tolist() == filled
    assert not submitted


def test_a_cache_on_disk_follows_a_file_that_a_task_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for k in (1, 2):
        np.save("0.npy", k)
        assert list(fl.range(1).map(lambda x: np.load(f"{x}.npy")).on_ray().cache("kept")) == [k]


def test_files_and_relative_names_work_from_another_folder(tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    for label in range(4):
        (tmp_path / f"photos/{label}").mkdir(parents=True)
        Image.new("RGB", (9, 7), (label * 60, 0, 9)).save(f"photos/{label}/a.png")
    np.save("x.npy", np.arange(12).reshape(6, 2))
    (tmp_path / "t.csv").write_text("a,b\n1,x\n2,y\n")
    fl.write_tfrecord(fl.read_csv("t.csv"), "t.tfrecord")
    photos = fl.read_image_folder("photos")
    for ds in (
        photos.decode_image("image", size=(4, 4)).augment("image", fl.image.RandomFlip(), seed=0),
        photos.filter(lambda row: row["label"] > 0).decode_image("image", size=(4, 4)),
        fl.read_numpy("x.npy"),
        fl.from_arrays(np.load("x.npy", mmap_mode="r")),
        fl.read_csv("t.csv"),
        fl.read_csv("t.csv", streaming=True).map(lambda row: row["a"]),
        fl.read_tfrecord("t.tfrecord"),
        fl.range(2).map(lambda i: np.load("x.npy")[i]),
    ):
        assert epoch_of(ds.batch(3).on_ray(), 1) == epoch_of(ds.batch(3), 1)


@pytest.fixture
def drivers_folder(tmp_path):
    """A folder by a name that only this process has."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("it needs Linux")
    opened = os.open(tmp_path, os.O_RDONLY)
    yield f"/proc/self/fd/{os.dup2(opened, 900, inheritable=False)}"
    os.close(900)
    os.close(opened)


def test_a_file_that_workers_cannot_see_is_an_error_within_seconds(drivers_folder, monkeypatch):
    path, began = f"{drivers_folder}/x.npy", time.monotonic()
    np.save(path, np.arange(6))
    for ds in (fl.read_numpy(path), fl.from_arrays(np.load(path, mmap_mode="r"))):
        with pytest.raises(fl.DataError, match=r"(?s)on the Ray node .*x.npy.*shared file system"):
            list(ds.on_ray())
    with pytest.raises(FileNotFoundError, match="The driver sees this file, and the Ray node"):
        list(fl.range(6).map(lambda i: np.load(path)[i], on_error="skip").on_ray())

    monkeypatch.setenv("FEEDLINE_CACHE_DIR", f"{drivers_folder}/cache")
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "1")
    with open(f"{drivers_folder}/t.csv", "w") as file:
        file.write("a,b\n" + "1,2\n" * 100)
    with pytest.raises(fl.DataError, match="Set FEEDLINE_CACHE_DIR to a folder that all nodes"):
        list(fl.read_csv(file.name).on_ray())
    assert time.monotonic() - began < 20


def test_a_module_that_workers_lack_is_named(drivers_folder, monkeypatch):
    with open(f"{drivers_folder}/only_here.py", "w") as file:
        file.write("def same(x):\n    return x\n")
    monkeypatch.syspath_prepend(drivers_folder)
    with pytest.raises(fl.PlanError, match="(?s)No module named 'only_here'.*py_modules"):
        list(fl.range(3).map(__import__("only_here").same).on_ray())


def test_requests_that_the_cluster_cannot_meet_are_errors():
    with pytest.raises(fl.FeedlineError, match="waited 0.5 s for a node with 3 CPU"):
        list(fl.range(3).on_ray(task_options={"num_cpus": 3}, timeout=0.5))
    with pytest.raises(fl.PlanError, match="task_options that Ray refuses.*cpus"):
        list(fl.range(3).on_ray(task_options={"cpus": 3}))
    with socket.create_server(("127.0.0.1", 0)) as other:
        ds = fl.range(3).on_ray(f"127.0.0.1:{other.getsockname()[1]}")
        with pytest.raises(fl.PlanError, match="has joined the one at"):
            list(ds)


def test_a_slow_task_is_reported(monkeypatch):
    monkeypatch.setenv("FEEDLINE_STALL_SECONDS", "0.2")
    with pytest.warns(fl.FeedlineWarning, match="for the task that starts at row 0 of range"):
        assert list(fl.range(1).map(lambda x: time.sleep(0.6) or x).on_ray()) == [0]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("source", [fl.range(24), a_stream(24)], ids=["indexed", "stream"])
def test_profile_times_the_steps_where_they_run(source, on_error):
    def slow(x):
        return time.sleep(0.02) or x

    ds = source.map(lambda x: x).map(slow, on_error=on_error).batch(4).on_ray()
    report = ds.profile(time_budget=60)
    slowest = report.slowest
    assert (slowest.step[:8], slowest.workers, slowest.elements) == ("map(slow", "Ray tasks", 24)
    assert slowest.seconds >= 24 * 0.02 / 2
    assert "add nodes" in report.advice[0]


def test_a_function_that_always_kills_its_worker_is_an_error_with_its_row():
    seen = []
    with pytest.raises(fl.FeedlineError, match="lost its worker 3 times on row 13 of range"):
        seen.extend(fl.range(16).map(lambda x: os._exit(1) if x == 13 else x).on_ray())
    assert seen == list(range(13))


def test_batches_stay_the_same_when_the_second_node_is_killed_in_mid_epoch(
    cluster, repeated, tmp_path
):
    (second,) = cluster.worker_nodes
    doomed, hold, held = second.node_id, tmp_path / "hold", tmp_path / "held"

    def marked(row):
        import ray

        time.sleep(0.01)
        node = ray.get_runtime_context().get_node_id()
        if node == doomed and hold.exists():  # So that a task is sure to die with the node.
            held.touch()
            time.sleep(120)
        # Results this large stay in the store of the node that made them, and die with it.
        return row, np.zeros(50_000), node

    def kill():
        while not held.exists():
            time.sleep(0.01)
        workers = psutil.Process(second.all_processes["raylet"][0].process.pid).children(True)
        cluster.remove_node(second, allow_graceful=False)
        for worker in psutil.wait_procs(workers, 0)[1]:
            worker.kill()

    def receive(count):
        for batch, _, where in islice(batches, count):
            seen.append(values(batch))
            nodes.extend(where.tolist())

    rows, seen, nodes = augmented(4000).repeat(), [], []
    batches = iter(rows.map(marked).on_ray().batch(4))
    with warnings.catch_warnings(action="error"):
        while len(seen) < 20 or doomed not in nodes[-8:]:
            receive(1)
        hold.touch()
        (killer := threading.Thread(target=kill, daemon=True)).start()
        while killer.is_alive():
            receive(1)
        receive(40)
    assert repeated, "no task was lost, so this shows nothing"
    assert set(nodes[-40:]) == {cluster.head_node.node_id}
    assert seen == [values(batch) for batch in islice(rows.batch(4), len(seen))]


def test_after_a_shutdown_in_mid_epoch_the_next_iteration_finds_the_cluster_and_resumes(cluster):
    ds, seen = fl.range(300).map(lambda x: x + 1).on_ray(max_tasks=1), []
    rows = iter(ds)
    seen.append(next(rows))
    ray.shutdown()
    with pytest.raises(fl.FeedlineError, match="Ray was shut down in mid-epoch"):
        seen.extend(rows)
    ds.load_state_dict(ds.state_dict())
    assert seen + list(ds) == list(range(1, 301))
    assert ray.get_runtime_context().gcs_address == cluster.address
