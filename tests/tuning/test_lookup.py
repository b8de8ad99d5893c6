"""Which config a call gets."""

import threading

import pytest
import torch

import triton_ops
from tests.ops.topk.support import assert_matches_oracle
from tests.support import DEVICE, assert_same_bits
from tests.tuning.support import GPU, call_of, edit, looked_up, store
from triton_ops import ConfigWarning, pin_config
from triton_ops.core import execution
from triton_ops.core.gpu import Gpu
from triton_ops.ops.elementwise.configs import Flat, Tiled
from triton_ops.ops.topk.configs import Block, Prune, Tile
from triton_ops.tuning import store as files
from triton_ops.tuning import tunable
from triton_ops.tuning.sweeps.ledger import Ledger

LINE = "topk --shape 3x512 --k 4"
pytestmark = pytest.mark.filterwarnings("error::triton_ops.ConfigWarning")


def config_for(line):
    return looked_up(line)[0].config


def run_topk():
    x = torch.randn(3, 512, device=DEVICE)
    assert_matches_oracle(triton_ops.topk(x, 4), x, 4)


def test_the_folders_are_asked_in_order(folders):
    assert isinstance(config_for(LINE), Tile)
    for folder, warps in zip(reversed(folders), (2, 4, 8), strict=True):
        store(folder, LINE, Block(warps))
        assert config_for(LINE) == Block(warps)


def test_a_call_runs_its_stored_config_and_looks_it_up_once(folder, configs_run, monkeypatch):
    store(folder, LINE, Block(4))
    run_topk()
    monkeypatch.setattr(tunable, "choose", None)
    run_topk()
    assert configs_run == [Block(4)]


def test_an_elementwise_entry_serves_its_op_and_layout_only(folder, configs_run):
    tiled = Tiled(width=16, height=32, warps=2)
    store(folder, "add --shape 40x48 --operand b=40x48/1x40", tiled)
    a, b = torch.randn(40, 48, device=DEVICE), torch.randn(48, 40, device=DEVICE).T
    assert_same_bits(triton_ops.add(a, b), a + b)
    assert_same_bits(triton_ops.add(a, b, out=torch.empty_like(a)), a + b)
    triton_ops.mul(a, b)
    triton_ops.add(a, a)
    assert [config == tiled for config in configs_run] == [True, True, False, False]


def test_select_shares_entries_among_comparisons(folder):
    store(folder, "select --shape 4096", Flat(256, 2))
    assert config_for("select_le --shape 4096") == Flat(256, 2)


def test_an_entry_of_its_own_comes_before_any_neighbour(folders):
    store(folders[0], "topk --shape 3x508 --k 4", Block(2))
    store(folders[2], LINE, Block(4))
    assert config_for(LINE) == Block(4)


def test_the_nearest_neighbour_is_taken_within_a_limit(folder):
    store(folder, "topk --shape 64x512 --k 16", Block(4))
    store(folder, "topk --shape 64x4096 --k 16", Block(16))
    assert config_for("topk --shape 100x700 --k 12") == Block(4)
    assert config_for("topk --shape 100x1600 --k 12") == Block(16)
    assert config_for("topk --shape 64x512 --k 16 --dtype fp32 --smallest") == Block(4)
    for far in (
        "64x512 --k 1",
        "65536x512 --k 16",
        "64x512 --k 16 --dtype bf16",
        "64x511 --k 16",
        "512x64 --k 16 --dim 0",
    ):
        assert looked_up(f"topk --shape {far}")[1] is None


def test_the_entries_of_an_unrelated_gpu_are_not_used(folder):
    store(folder, LINE, Block(4))
    assert looked_up(LINE, Gpu("Another GPU", 80))[1] is None


def test_a_neighbour_whose_config_is_illegal_here_is_passed_over(folder):
    store(folder, "topk --shape 64x1024 --k 32", Tile(1, 128, 1))
    assert looked_up("topk --shape 64x1024 --k 33 --dtype fp32")[1] is None
    store(folder, "topk --shape 64x2048 --k 128", Block(16))
    assert config_for("topk --shape 64x1024 --k 33") == Block(16)


def test_a_neighbour_that_kept_the_default_keeps_it_here(folder):
    store(folder, "topk --shape 3x256 --k 4", None)
    store(folder, "topk --shape 3x2048 --k 4", Block(4))
    assert isinstance(config_for(LINE), Tile)


def test_a_config_is_not_borrowed_across_a_cliff(folder):
    store(folder, "topk --shape 512x32768 --k 32", fused := Prune(32, 256, 1, 8, split=False))
    assert config_for("topk --shape 400x32768 --k 32") == fused
    assert config_for(f"topk --shape {min(GPU.multiprocessors - 1, 128)}x32768 --k 32").split


def test_a_pruning_config_scales_to_a_longer_row(folder):
    store(folder, "topk --shape 64x32768 --k 32", config := Prune(32, 64, 1, 4, split=True))
    assert config_for("topk --shape 64x40000 --k 32") == config


def change(**fields):
    return lambda document: document["entries"][0].update(fields)


FAULTS = {
    "not an object": (lambda document: document.update(entries=[3, None]), "entry 1: it is not a JSON object"),
    "no timing": (lambda document: document["entries"][0].pop("us"), "its us is missing"),
    "nan": (change(us=float("nan")), "its us must be a number above 0, not NaN"),
    "bad call": (change(call="topk --shape 3x512"), "needs --k"),
    "another op": (change(call="add --shape 3x512"), "is not one call of topk"),
    "algorithm": (change(config={"algorithm": "heap"}), "algorithm must be one of"),
    "field": (change(config={"algorithm": "block", "wraps": 4}), "exactly the fields algorithm, warps"),
    "text": (change(config={"algorithm": "block", "warps": "4"}), "warps must be a whole number"),
    "zero": (change(config={"algorithm": "block", "warps": 0}), "warps must be a whole number"),
    "three": (change(config={"algorithm": "block", "warps": 3}), "not a power of two"),
    "many": (change(config={"algorithm": "block", "warps": 64}), "warps is above 16"),
    "huge": (change(config={"algorithm": "tile", "rows": 4096, "span": 4, "warps": 1}), "registers"),
    "unfit": (change(config={"algorithm": "nested", "chunk": 256, "group": 1}), "cannot take k = 4 of n = 512"),
    "other kernels": (change(revision=99), "outdated.*revision 99"),
    "old Triton": (change(triton="3.1.0"), "outdated.*Triton '3.1.0'"),
    "newer format": (lambda document: document.update(format_version=2), "has format 2"),
    "no entries": (lambda document: document.pop("entries"), "its entries is missing"),
}


@pytest.mark.parametrize(("damage", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_gives_one_warning_and_the_next_config(folders, configs_run, damage, cause):
    store(folders[2], LINE, Block(2))
    edit(path := store(folders[0], LINE, Block(4)), damage)
    with pytest.warns(ConfigWarning, match=f"{path}.*{cause}") as caught:
        run_topk()
    looked_up("topk --shape 5x256 --k 2")  # another warning would be an error here
    assert len([each for each in caught if each.category is ConfigWarning]) == 1
    assert configs_run == [Block(2)]


@pytest.mark.parametrize("content", [b"", b"{", b"\x80\x81"])
def test_an_unreadable_file_gives_a_warning_and_the_heuristic(folder, content):
    (path := store(folder, LINE, Block(4))).write_bytes(content)
    with pytest.warns(ConfigWarning, match=str(path)):
        run_topk()


def test_an_entry_of_the_released_kernels_serves_until_a_sweep_replaces_it(folder):
    store(folder, LINE, Block(4), revision=2)
    assert config_for(LINE) == Block(4)
    assert not Ledger(folder, GPU).finished([call_of(LINE)])
    store(folder, LINE, Block(2))
    assert Ledger(folder, GPU).finished([call_of(LINE)])


def test_good_entries_beside_a_damaged_one_are_used(folder):
    edit(store(folder, LINE, Block(4)), lambda document: document["entries"].insert(0, {}))
    with pytest.warns(ConfigWarning):
        assert config_for(LINE) == Block(4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(folder, encoding):
    path = store(folder, LINE, Block(4))
    text = path.read_text().replace("\n", "\r\n\r\n").replace("block", "Block").replace("topk --", " TOPK  --")
    path.write_bytes(text.encode(encoding))
    assert config_for(LINE) == Block(4)


def test_shipped_entries_serve_under_another_triton(folders):
    store(folders[2], LINE, Block(4), triton="3.1.0")
    assert config_for(LINE) == Block(4)


def test_a_lookup_writes_nothing(folders, monkeypatch, tmp_path):
    store(folders[2], LINE, Block(4))
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(files, "FileLock", None)
    assert config_for(LINE) == Block(4)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_config_that_does_not_compile_falls_back(folder, monkeypatch):
    path, bind = store(folder, LINE, Block(4)), execution.bind
    monkeypatch.setattr(execution, "bind", lambda plan, *rest: 1 / 0 if plan.config == Block(4) else bind(plan, *rest))
    with pytest.warns(ConfigWarning, match=f"{path}: block warps=4 failed"):
        run_topk()


def test_pins_beat_the_store_and_nest(folder, configs_run):
    store(folder, LINE, Block(4))
    run_topk()
    with pin_config("topk", {"algorithm": "block", "warps": 2}):
        run_topk()
        with pin_config("topk", None), pin_config("add", {"algorithm": "flat", "block": 64, "warps": 1}):
            run_topk()
        thread = threading.Thread(target=run_topk)
        thread.start()
        thread.join()
    run_topk()
    assert configs_run == [Block(4), Block(2), Tile(1, 128, 1), Block(2), Block(4)]


def test_an_illegal_pin_is_an_error_and_ends_with_its_block(folder):
    x = torch.randn(64, device=DEVICE)
    tiled = {"algorithm": "tiled", "width": 16, "height": 16, "warps": 1}
    with pytest.raises(ValueError, match=r"add: the pinned config, tiled .* no two axes"), pin_config("add", tiled):
        triton_ops.add(x, x)
    assert_same_bits(triton_ops.add(x, x), x + x)


@pytest.mark.parametrize(
    ("op", "config", "cause"),
    [("sort", None, "op must be one of"), ("topk", "block", "config must map"), ("topk", {}, "config's algorithm")],
)
def test_a_bad_pin_is_refused_at_once(op, config, cause):
    with pytest.raises(ValueError, match=f"pin_config: {cause}"):
        pin_config(op, config)


def test_a_pin_reaches_compiled_code(folder, configs_run):
    compiled, x = torch.compile(lambda x: triton_ops.topk(x, 4), backend="eager"), torch.randn(3, 512, device=DEVICE)
    compiled(x)
    with pin_config("topk", {"algorithm": "block", "warps": 2}):
        assert_matches_oracle(compiled(x), x, 4)
    assert configs_run[-1] == Block(2)


@pytest.mark.gpu
def test_the_first_lookup_may_happen_inside_a_graph_capture(folder, configs_run):
    store(folder, LINE, Block(8))
    x, graph = torch.randn(3, 500, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = triton_ops.topk(x, 4)
    graph.replay()
    assert_matches_oracle(result, x, 4)
    assert configs_run == [Block(8)]
