import shutil
import sys

import numpy as np
import pytest

from benchmarks import large_files
from tests.storage.samples import FORMATS, output_of

pytestmark = pytest.mark.slow

# With pyarrow loaded and its threads started, a process counts for about 250 MB.
CAP = 400 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds mapped memory to the cap")
@pytest.mark.parametrize("suffix", large_files.READERS)
def test_a_file_three_times_the_memory_gives_a_shuffled_epoch(tmp_path, suffix):
    path, rows, width = tmp_path / f"data.{suffix}", 320_000, 4000
    try:
        large_files.write(path, rows, width)
        assert path.stat().st_size > 3 * CAP
        found = large_files.epoch_in_new_process(path, tmp_path / "cache", CAP)
    finally:
        shutil.rmtree(tmp_path)
    assert (found["rows"], found["distinct"], found["text"]) == (rows, rows, rows * width)
    # A uniform shuffle moves a row by a third of the length, on average.
    assert found["moved"] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("suffix", FORMATS)
def test_many_shards_need_few_handles(tmp_path, suffix):
    (reader, write), count = FORMATS[suffix], 10_000 if suffix == "tfrecord" else 200
    contents = []
    for number in range(10):
        write(tmp_path / f"0000{number}.{suffix}", np.array([number]))
        contents.append((tmp_path / f"0000{number}.{suffix}").read_bytes())
    for number in range(10, count):
        (tmp_path / f"{number:05}.{suffix}").write_bytes(contents[number % 10])
    code = """
        import resource, sys, feedline as fl
        from tests.storage.samples import ids_in
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        for streaming in (False, True):
            rows = getattr(fl, sys.argv[1])(sys.argv[2], streaming=streaming)
            print(sorted(ids_in(rows.shuffle(100, seed=0).batch(100).to_numpy())))
    """
    wanted = f"{sorted([*range(10)] * (count // 10))}\n"
    assert output_of(code, reader.__name__, tmp_path) == wanted * 2
