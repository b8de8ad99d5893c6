"""One suite for both worlds: compiled on a GPU, and in Triton's interpreter where there is none."""

import fcntl
import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    os.environ["OMP_NUM_THREADS"] = "1"  # for NumPy and torch in the processes to come, whose idle threads would spin
TESTS = Path(__file__).parent
# For the processes that tests start. Without bytecode, each of them would compile our source.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS.parent), str(TESTS / "support" / "startup"), os.getenv("PYTHONPATH")])
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# On the CPU, Inductor would spend minutes on test programs that find out which vector instructions it may use.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(item.get_closest_marker("alone")))  # or its worker would wait for all the others


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have made


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report all that was frozen as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not ON_GPU and "slow" not in item.config.option.markexpr:
        pytest.skip("runs with -m slow")


@pytest.fixture(autouse=ON_GPU)
def _sharing_the_gpu(request, tmp_path_factory):
    """The workers give large blocks of memory back, and leave the GPU to a test that is marked `alone`."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
        if torch.cuda.memory_reserved() > 2**30:
            torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_UN)  # a forked process may still have the file open


@pytest.fixture(autouse=True)
def _seed():
    (torch if ON_GPU else torch.default_generator).manual_seed(0)  # torch's own walks the stack for each absent device


@pytest.fixture(autouse=True)
def _restoring_tf32():
    """Tests turn it on, and so does a Trainer that compiles. Dynamo copies the process's flag to the matmul's."""
    before = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    with torch.backends.__allow_nonbracketed_mutation():  # Importing OpInfo would lock the flags for all later tests.
        yield
    torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    from tests.support import quick_interpreter

    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:  # the compiler builds its types with the same classes
            quick_interpreter.install(patch)
        yield


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_configs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_OPS_CONFIG_DIR", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Three empty stores, in the order of lookup."""
    from triton_ops.tuning import folders, lookup

    monkeypatch.setenv("TRITON_OPS_CONFIG_DIR", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(folders, "SHIPPED", tmp_path / "shipped")
    lookup.reload()
    yield list(folders.folders().values())
    lookup.reload()


@pytest.fixture
def folder(folders):
    """The store that sweeps write to."""
    return folders[0]


@pytest.fixture(params=["kernels", "reference"])
def path(request, monkeypatch):
    """The kernels, and then what CPU tensors get outside the interpreter."""
    from triton_ops.core import entry

    if request.param == "reference":
        monkeypatch.setattr("triton_ops.core.op.runs_kernels", lambda device: False)
    entry.drop_plans()
    yield request.param
    entry.drop_plans()


@pytest.fixture
def plans_run(monkeypatch):
    """Each plan that an op binds."""
    return _recorded_of_plans(monkeypatch, lambda plan: plan)


@pytest.fixture
def configs_run(monkeypatch):
    return _recorded_of_plans(monkeypatch, lambda plan: plan.config)


def _recorded_of_plans(monkeypatch, pick):
    from triton_ops.core import entry, execution

    picked, bind = [], execution.bind
    monkeypatch.setattr(execution, "bind", lambda plan, *rest: (bind(plan, *rest), picked.append(pick(plan)))[0])
    entry.drop_plans()
    return picked
