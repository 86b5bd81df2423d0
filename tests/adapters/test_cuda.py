"""`to_torch` on a device. Each test runs on a GPU if there is one, and on a stand-in for one.

The stand-in keeps tensors on the CPU and records the CUDA calls, with their threads and streams.
It shows that the calls are the intended ones, and not that CUDA does what they intend.
"""

import io
import re
import threading
import time
from contextlib import contextmanager, nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import feedline as fl
from tests.adapters.test_loaders import NUMBERS, X, bits, extremes, pipeline, two_epochs
from tests.contract.checks import block_bytes

pytestmark = pytest.mark.slow


class Stream:
    """An event is the number of copies that its stream had been given."""

    def __init__(self, index, priority=0):
        self.index, self.copies, self.waited = index, 0, 0

    def record_event(self):
        return self.copies

    def wait_event(self, copies):
        self.waited = max(self.waited, copies)


@pytest.fixture
def stand_in(monkeypatch):
    import torch

    from feedline._adapters.torch import tensors

    gpu = SimpleNamespace(current=0, free=1 << 30, asked=[], copies=[], main=Stream(0))
    local, empty, to = threading.local(), torch.empty, torch.Tensor.to

    @contextmanager
    def on_stream(stream):
        local.stream = stream
        yield
        local.stream = gpu.main

    def pinned(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        tensor.was_pinned = pin_memory
        return tensor

    def copied(tensor, device, **options):
        if getattr(device, "type", None) != "cuda":
            return to(tensor, device, **options)
        stream, result = getattr(local, "stream", gpu.main), tensor.clone()
        stream.copies += 1
        is_async = options.get("non_blocking") and getattr(tensor, "was_pinned", False)
        result.copy = SimpleNamespace(device=device, stream=stream, number=stream.copies)
        vars(result.copy).update(thread=threading.get_ident(), is_async=is_async, used_on=None)
        gpu.copies.append(result.copy)
        return result

    def record_stream(tensor, stream):
        if hasattr(tensor, "copy"):
            assert stream.waited >= tensor.copy.number
            tensor.copy.used_on = stream

    for name, value in {
        "is_available": lambda: True,
        "current_device": lambda: gpu.current,
        "current_stream": lambda _: gpu.main,
        "mem_get_info": lambda device: gpu.asked.append(device) or (gpu.free, 1 << 30),
        "device": nullcontext,
        "stream": on_stream,
        "Stream": Stream,
        "_sleep": lambda _: time.sleep(0.01),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(torch.Tensor, "to", copied)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    tensors._side_stream.cache_clear()
    yield gpu
    tensors._side_stream.cache_clear()


@pytest.fixture
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", "stand_in", "gpu"])
def device(request):
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(request.param)
    return "cuda"


FROM_THE_HOST = {
    "arrays": pipeline,
    "a stream": lambda: pipeline(streams=True),
    "a function": lambda: fl.from_arrays(X).map(lambda x: x[::2]).batch(9),
    "a function of batches": lambda: fl.from_arrays(X).batch(9).map(np.transpose),
    "prefetched": lambda: fl.from_arrays(X).filter(np.any).batch(9).prefetch(),
    "no values": lambda: fl.from_arrays(X[:, :0], X).batch(9),
}


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        pipeline,
        lambda: fl.from_arrays(X).split(test=0.1).train.shuffle(seed=1).repeat(2).batch(7).skip(2),
        lambda: fl.from_arrays(X).windows(4, horizon=2).batch(8, True).shuffle(seed=0).batch(2),
        lambda: fl.from_arrays(X, X[:, 0]).repeat(2).shuffle(seed=0).take(30),
        lambda: fl.from_arrays(X).shuffle(seed=0).batch(9).prefetch(),
        lambda: fl.from_arrays(X).batch(9).distribute(rank=2, world_size=3, remainder="pad"),
    ],
)
def test_a_device_gets_the_order_of_the_host(device, resident, build):
    for size in (200, 4 << 20):
        with block_bytes(size):
            assert two_epochs(build().to_torch(device, resident=resident)) == two_epochs(build())


@pytest.mark.parametrize("kind", FROM_THE_HOST)
def test_the_state_counts_what_the_loop_received(device, kind):
    build = FROM_THE_HOST[kind]
    first, second = two_epochs(build())
    for count in (1, 3, len(first)):
        saved, loader = build().to_torch(device), build().to_torch(device)
        assert len(list(islice(saved, count))) == count
        loader.load_state_dict(saved.state_dict())
        assert two_epochs(loader) == [first[count:], second]


def test_an_error_comes_in_order_and_is_not_counted(device):
    ds, seen = fl.range(9).map(lambda x: 1 // (int(x) - 5)).batch(2), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(ds.to_torch(device))
    assert len(seen) == ds.state_dict()["position"] == 2


@pytest.mark.parametrize("resident", [False, True])
def test_every_dtype_arrives_exactly(device, resident):
    columns = {name: np.resize(extremes(name), 4) for name in NUMBERS}
    for names in (NUMBERS, NUMBERS[:-3]):  # Without those of ml_dtypes, whole blocks are sent.
        ds = fl.from_arrays({name: columns[name] for name in names}).batch(1)
        *_, batch = ds.to_torch(device, resident=resident)
        assert [bits(batch[name]) for name in names] == [bits(columns[name][3:]) for name in names]


def test_text_stays_text_and_ragged_rows_move(device):
    rows = {"text": ["a", None], "tokens": fl.Ragged([1, 2, 3], [0, 1, 3]), "label": [0, 1]}
    (batch,) = fl.from_arrays(rows).batch(2).to_torch(device)
    assert (batch["text"], batch["tokens"].device) == (["a", None], batch["label"].device)
    assert [row.tolist() for row in batch["tokens"].unbind()] == [[1], [2, 3]]


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_elements_have_memory_of_their_own(device, size, resident):
    import torch

    if device == "cpu" and not resident:
        pytest.skip("there they are made from NumPy's memory")
    ds = fl.from_arrays(X).shuffle(seed=0)
    *_, first, second = (ds.batch(size) if size else ds).to_torch(device, resident=resident)
    weight = torch.ones(3, requires_grad=True, device=first.device)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == first.reshape(-1, 3).sum(0).tolist()
    torch.save(first, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=False).untyped_storage().nbytes() == first.nbytes


@pytest.mark.parametrize("resident", [False, True])
def test_a_slow_consumer_sees_no_batch_overwritten(device, resident):
    import torch

    x = np.arange(40_000 * 128, dtype=np.int32).reshape(-1, 128)
    ds = fl.from_arrays(x, x[:, 0]).shuffle(seed=0).batch(2000)
    loader, right = ds.to_torch(device, resident=resident), []
    for rows, firsts in loader:
        # On a GPU the check is queued behind this wait, while the host runs on.
        torch.cuda._sleep(50_000_000) if device == "cuda" else time.sleep(0.01)
        right.append((rows - firsts[:, None] == torch.arange(128, device=rows.device)).all())
        rows.zero_()
    assert [bool(ok) for ok in right] == [True] * 20
    assert all(rows.any() for rows, _ in loader)


@pytest.mark.parametrize("kind", [*FROM_THE_HOST, "text", "resident"])
def test_no_batch_is_copied_by_the_training_thread(stand_in, kind):
    build = FROM_THE_HOST.get(kind, lambda: fl.from_arrays(X, ["a"] * 100).batch(9))
    loader = (pipeline if kind == "resident" else build)().to_torch(
        "cuda", resident=kind == "resident"
    )
    list(loader)
    stand_in.copies.clear()
    list(loader)
    assert len({copy.thread for copy in stand_in.copies} - {threading.get_ident()}) == 1
    for copy in stand_in.copies:
        assert copy.is_async
        assert copy.thread != threading.get_ident()
        assert copy.stream is not copy.used_on is stand_in.main


def test_all_epochs_and_loaders_share_one_side_stream_and_leave_no_thread(stand_in):
    before = set(threading.enumerate())
    for loader in (pipeline().to_torch("cuda"), pipeline().to_torch("cuda:0")):
        list(loader)
        next(iter(loader))
    assert len({copy.stream for copy in stand_in.copies}) == 1
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("resident", [False, True])
def test_bare_cuda_is_the_device_that_is_current_when_the_loop_starts(stand_in, resident):
    loader = pipeline().to_torch("cuda", resident=resident)
    for stand_in.current in (3, 1):
        stand_in.copies.clear()
        list(loader)
        assert {copy.device.index for copy in stand_in.copies} == {stand_in.current}
    assert [device.index for device in stand_in.asked] == [3, 1] * resident


def test_rows_that_do_not_fit_come_from_the_host(stand_in):
    stand_in.free = 1000
    with pytest.warns(fl.FeedlineWarning, match="from the host after all") as caught:
        assert two_epochs(pipeline().to_torch("cuda", resident=True)) == two_epochs(pipeline())
    assert len(caught) == 1


def test_the_copying_thread_is_exempt_from_graph_capture(stand_in, monkeypatch):
    modes = {}

    def exchange(mode):
        modes[threading.get_ident()] = mode._obj.value

    loader = pipeline().to_torch("cuda")
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr("ctypes.CDLL", lambda _: driver)
    list(loader)
    assert modes == {stand_in.copies[0].thread: 2}


def test_a_graph_is_captured_while_blocks_are_copied(gpu):
    import torch

    x = np.arange(400_000 * 128, dtype=np.int32).reshape(-1, 128)
    batches = iter(fl.from_arrays(x).batch(2000).to_torch("cuda"))
    for number, batch in enumerate(islice(batches, 30)):
        graph, static = torch.cuda.CUDAGraph(), batch.clone()
        with torch.cuda.graph(graph):  # It empties the caches, so the next copy must allocate.
            time.sleep(0.01)
            least = static.min()
        graph.replay()
        assert int(least) == number * 2000 * 128


def test_epochs_strand_no_memory(gpu):
    import torch

    loader = fl.from_arrays(np.zeros((50_000, 128), "f4")).batch(2000).to_torch("cuda")
    reserved = []
    for _ in range(20):
        assert sum(map(len, loader)) == 50_000
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2] + 3 * 50_000 * 128 * 4


def test_the_gpu_benchmark_runs(monkeypatch):
    import torch

    from benchmarks.workloads import gpu

    monkeypatch.setattr(gpu, "WARM_STEPS", 1)
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = np.zeros((4, 8, 8, 3), "u1")
    assert gpu.resnet18(torch.nn)(torch.zeros(2, 3, 8, 8)).shape == (2, 10)
    small = torch.nn.Sequential(torch.nn.Conv2d(3, 10, 8), torch.nn.Flatten())
    cases = [("MLP", gpu.mlp(torch.nn), np.zeros((9, 135), "f4"), 4, 1, 1.15)]
    table = gpu.table(device, "this", [*cases, ("Images", small, images, 2, 1, 1.03)])
    assert re.findall(r"x \(at most ([\d.]+)", table) == ["1.03", "1.15", "1.03", "1.03"]
