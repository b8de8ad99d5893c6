"""Stored entries for the GPU, or the interpreter, that the tests run on."""

import json

import triton

from tests.support import DEVICE
from triton_ops.core.gpu import gpu_of
from triton_ops.tuning import lookup
from triton_ops.tuning import store as files
from triton_ops.tuning.calls import parse_line, space_of, spaces
from triton_ops.tuning.store import Entry

GPU = gpu_of(DEVICE)


def call_of(line):
    (call,) = parse_line(line)
    return call


def path_of(folder, op="topk"):
    return files.path_in(folder, GPU.name, op)


def store(folder, line, config, gpu=GPU, **changes):
    op = call_of(line).function
    measured = {"us": 10.0, "noise_us": 0.1, "default_us": 12.0, "complete": True, "triton": triton.__version__}
    entry = Entry(line, config, **measured | {"revision": space_of(op).revision} | changes)
    files.save(path := files.path_in(folder, gpu.name, op), gpu, entry)
    lookup.reload()
    return path


def stored_entries(folder, op="topk"):
    return json.loads(path_of(folder, op).read_text())["entries"]


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    lookup.reload()


def looked_up(line, gpu=GPU):
    """The plan, and the entry behind it."""
    return lookup.choose(call_of(line), gpu)


def only_candidates(monkeypatch, configs):
    """Besides the heuristic's, for any sweep in this process."""
    for space in set(spaces().values()):
        monkeypatch.setitem(vars(space), "candidates", lambda problem: configs)
