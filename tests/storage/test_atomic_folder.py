"""Staging folders, publishing and leases, with the lock beside the folder and inside it."""

import gc
import shutil
import subprocess
import time

import pytest

from feedline._storage.atomic_folder import (
    DAY,
    Lease,
    StagingDir,
    is_abandoned,
    is_leased,
    publish,
)
from tests.storage.samples import python

FILLER = """
    import shutil, sys
    from pathlib import Path
    from feedline._storage.atomic_folder import StagingDir

    staging = StagingDir(Path(sys.argv[1]), shutil.rmtree, lock_inside=sys.argv[2] == "True")
    print(flush=True)
    input()
"""

either_lock = pytest.mark.parametrize("lock_inside", [False, True])


@either_lock
def test_a_lease_ends_with_its_holder(tmp_path, lock_inside):
    (folder := tmp_path / "entry").mkdir()
    lease, holder = Lease(lock_inside=lock_inside), set()
    lease.put_in(folder)
    lease.tie_to(holder)
    assert is_leased(folder)
    assert is_leased(folder), "looking must not free the lock"
    assert len(list(tmp_path.iterdir())) == (1 if lock_inside else 2)
    del holder
    gc.collect()
    assert not is_leased(folder)
    assert not list(folder.iterdir())


@either_lock
def test_a_staging_folder_is_abandoned_once_its_process_is_killed(tmp_path, lock_inside):
    folder, pipes = tmp_path / "a.part", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(FILLER, folder, lock_inside), **pipes) as filler:
        filler.stdout.readline()
        assert not is_abandoned(folder)
        filler.kill()
    assert is_abandoned(folder)
    assert is_abandoned(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_staging_folder_without_a_lease_yet_is_given_a_day(tmp_path, monkeypatch):
    assert not is_abandoned(tmp_path)
    tomorrow = time.time() + DAY + 60
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert is_abandoned(tmp_path)


@pytest.mark.parametrize(("is_whole", "kept"), [(True, "first"), (False, "second")])
def test_the_first_to_publish_wins_unless_its_folder_is_damaged(tmp_path, is_whole, kept):
    for content in ("first", "second"):
        staging = StagingDir(tmp_path / f"{content}.part", shutil.rmtree, lock_inside=True)
        ((written := staging.new_folder()) / "data").write_text(content)
        publish(written, tmp_path / "entry", lambda: is_whole, shutil.rmtree)
        staging.close()
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
    assert (tmp_path / "entry" / "data").read_text() == kept
