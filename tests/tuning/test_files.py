"""Writing to the store."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from tests.tuning.support import edit, path_of, store, stored_entries
from triton_ops.core.gpu import Gpu
from triton_ops.ops.topk.configs import Block, Prune
from triton_ops.tuning import store as files
from triton_ops.tuning.store import StoreError

LINE = "topk --shape 8x512 --k 4"
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def test_a_file_of_format_1_opens_whole():
    contents = files.read(Path(__file__).parent / "format_1" / "topk.json")
    assert (contents.gpu, contents.faults) == (Gpu("Example GPU", 108), [])
    first, second = contents.entries.values()
    assert (first.config, first.default_us, first.complete) == (None, 3.5, False)
    assert (second.config, second.us, second.noise_us) == (Prune(32, 256, 1, 4, split=False), 104.2, 1.1)


def test_entries_are_one_a_line_in_the_order_of_their_sizes(folder):
    for n in (1000, 64, 512):
        path = store(folder, f"topk --shape 8x{n} --k 4", Block(1))
    lines = [line.strip(" ,") for line in path.read_text().splitlines() if '"call"' in line]
    assert [json.loads(line)["call"].split()[2] for line in lines] == ["8x64", "8x512", "8x1000"]


def test_a_call_with_the_same_plan_replaces_the_entry(folder):
    store(folder, LINE, Block(1))
    store(folder, "topk --shape 2x4x512 --k 4", Block(2))
    assert [entry["config"]["warps"] for entry in stored_entries(folder)] == [2]


def test_what_is_not_understood_is_kept(folder):
    path, strangers = store(folder, LINE, None), [7, {"call": "topk --shape ?"}, {"no": "call"}]
    edit(path, lambda document: (document["entries"].extend(strangers), document.update(note="mine")))
    store(folder, "topk --shape 8x64 --k 4", None)
    assert all(each in stored_entries(folder) for each in strangers)
    assert json.loads(path.read_text())["note"] == "mine"


@pytest.mark.parametrize(
    "content",
    [b'{"format_version": 1, "entr', b"\xff\xfe\x00\xd8\x01", b"[]", b"[" * 10**5, b'{"format_version": 2}'],
    ids=["truncated", "binary", "a list", "deep", "newer"],
)
def test_an_unreadable_file_is_never_overwritten(folder, content):
    path = store(folder, LINE, None)
    path.write_bytes(content)
    for attempt in (lambda: store(folder, LINE, None), lambda: files.check_writable(path)):
        with pytest.raises(StoreError, match=str(path)):
            attempt()
    assert path.read_bytes() == content


def test_an_empty_file_is_filled(folder):
    store(folder, LINE, None).write_text("")
    store(folder, LINE, Block(1))
    assert len(stored_entries(folder)) == 1


def test_a_folder_that_cannot_be_made_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(StoreError, match=f"cannot write {path_of(folder)}"):
        store(folder, LINE, None)


def test_a_linked_file_stays_linked(folder, tmp_path):
    path = store(folder, LINE, None)
    path.symlink_to(path.rename(tmp_path / "topk.json"))
    store(folder, "topk --shape 8x64 --k 4", None)
    assert path.is_symlink()
    assert len(stored_entries(folder)) == 2


def test_eight_processes_at_once_lose_nothing(folder):
    barrier = FORK.Barrier(8)

    def write(rows):
        barrier.wait()
        for k in range(1, 7):
            store(folder, f"topk --shape {rows}x512 --k {k}", Block(1))

    processes = [FORK.Process(target=write, args=(rows,)) for rows in range(1, 9)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len({entry["call"] for entry in stored_entries(folder)}) == 48


def test_a_kill_in_mid_write_loses_nothing_and_leaves_no_lock(folder):
    before = store(folder, LINE, Block(1)).read_bytes()

    def write_and_die():
        os.fsync = lambda descriptor: (os.ftruncate(descriptor, 20), os.kill(os.getpid(), signal.SIGKILL))
        store(folder, "topk --shape 8x64 --k 4", None)

    process = FORK.Process(target=write_and_die)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert path_of(folder).read_bytes() == before
    store(folder, "topk --shape 8x32 --k 4", None)
    assert len(stored_entries(folder)) == 2
