"""`triton-ops profile`: how it counts steps, and what it says."""

import importlib
import io
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from tests.support import DEVICE, ROOT
from tests.tuning.support import call_of
from triton_ops.tools.cli.main import main
from triton_ops.tools.cli.profile import print_profile
from triton_ops.tools.profile import steps
from triton_ops.tools.profile.gains import Gain, gains_in
from triton_ops.tools.profile.steps import Profile, profile_steps
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.shape_list import read_calls

SCRIPT = """
import os, sys, torch
print(__name__, sys.argv[1:])
os.chdir("elsewhere")
x = torch.randn(4, 30, requires_grad=True)
optimiser = torch.optim.SGD([x])
for step in range(int(sys.argv[1])):
    try:
        x.topk(3).values.sum().backward()
        optimiser.step()
    except Exception:
        pass
sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["triton-ops", "profile", *line.split()])
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setattr(steps, "_gpus_in_use", list)  # other tests have used any that there is
        try:
            main()
            status = 0
        except SystemExit as ending:
            status = ending.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("length", [2, 10**9])
def test_with_no_gpu_it_lists_the_calls_and_says_that_it_timed_nothing(profile, length, tmp_path):
    status, output = profile(f"train.py {length} 0 --help")
    assert (status, f"__main__ ['{length}', '0', '--help']" in output, "Nothing was timed" in output) == (0, True, True)
    (line,) = map(str, read_calls(tmp_path / "triton-ops-shapes.txt", parse_line))
    assert line == "topk --shape 4x30 --k 3 --dtype float32"
    assert output.split(line)[1].split()[0] == "1"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train.py 0 0", "Error: train.py ended after 0 of the 2 steps", ""),
        ("train.py 1 0", "Error: train.py ended after 1 of the 2 steps", ""),
        ("train.py 2 7", "7", ""),
        ("missing.py", "2", "missing.py is not a file"),
        ("--record train.py train.py", "2", "is a Python file"),
        ("--record no/list.txt train.py", "2", "cannot write"),
        ("--steps 0 train.py", "2", "--steps"),
    ],
)
def test_bad_input(profile, line, status, message, tmp_path):
    ending, output = profile(line)
    assert (str(ending).startswith(status), message in output, "calls a step" in output) == (True, True, False)
    assert (tmp_path / "train.py").read_text() == SCRIPT


def test_a_compiled_optimiser_never_hides_the_calls_in_silence(profile, tmp_path):
    compiled = SCRIPT.replace("optimiser.step()", 'torch.compile(optimiser.step, backend="eager")()')
    (tmp_path / "train.py").write_text(compiled)
    ending, output = profile("train.py 9 0")
    assert "set TORCHDYNAMO_DISABLE=1" in ending if ending else "topk --shape 4x30 --k 3" in output


def test_a_step_counts_once_however_many_optimisers_take_part():
    class Wrapping(torch.optim.SGD):
        def step(self):
            return super().step()

    def script():
        first, second = Wrapping([x := torch.ones(3, device=DEVICE)]), torch.optim.SGD([x])
        for step in itertools.count():
            taken.append(x.kthvalue(1))
            first.step()
            second.step()
            first = Wrapping([x]) if step == 1 else first

    taken = []
    found = profile_steps(script, 1, 3)
    assert (found.recorded_steps, found.seen_steps, gains_in(found.nodes)[0].count) == (3, len(taken), 3)
    torch.optim.SGD([torch.ones(1)]).step()
    assert found.seen_steps == len(taken)


def test_each_measurement_has_steps_of_its_own(monkeypatch):
    """A clock that counts steps, and kernels from before and after the recorder's start, stand in for a GPU."""

    def script():
        optimiser, double = torch.optim.SGD([x := torch.ones(3)]), torch.compile(lambda x: x.median(), backend="eager")
        while True:
            clock.append(double(x))
            optimiser.step()

    clock, profiler = [], steps._profiler
    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: len(clock) ** 2))
    monkeypatch.setattr(steps, "_gpus_in_use", lambda: [0])
    monkeypatch.setattr(steps, "_profiler", lambda gpus: profiler([]))
    monkeypatch.setattr(steps, "_spans_on_gpu", lambda events: [(-5, -1), (-9, -7), (-4, -3), (1e12, 1e12 + 8)])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda index: None)
    found = profile_steps(script, 3, 2)
    assert (len(clock), found.wall_us, found.busy_us, found.recorded_us) == (9, (5**2 - 3**2) / 2 * 1e6, 3, 8)
    assert (found.is_compiled, gains_in(found.nodes)[0].count) == (True, 2)


def said(busy_us, *times, recorded_us=16000):
    call, text = call_of("topk --shape 4x30 --k 3"), io.StringIO()
    gains = [Gain(call, "topk", None, 2, 1, *each) for each in times]
    print_profile(Profile(8, 2, [None] * 10, recorded_us, 10000, busy_us), gains, Console(file=text, width=300))
    return " ".join(text.getvalue().split())


def test_what_it_says_of_a_timed_step():
    text = said(8000, (8000, 6000), (4000, 100))
    assert "A step takes 10.00 ms, and the GPU works for 80% of it. It is bound by the GPU." in text
    assert all(each in text for each in ("1 10% 50.0% 3.00 ms, 30% of the step", "25.0% nothing", "at most: 3.05 ms"))
    assert "It is bound by the host" in said(3000, (8000, 6000))
    assert "it has nothing to gain here" in said(8000)
    assert "saw no work on the GPU" in (blind := said(0, (0, 0), recorded_us=0))
    assert "bound" not in blind


@pytest.mark.parametrize(
    ("task", "functions"),
    [
        ("sae", {"linear_topk", "sparse_matmul"}),
        ("distill", {"topk_log_softmax", "gather_log_softmax"}),
        ("policy", {"gather_log_softmax"}),
        ("moe", {"moe_route", "moe_experts", "linear_cross_entropy"}),
        ("moe eager", {"moe_route", "moe_experts", "linear_cross_entropy"}),
    ],
)
def test_it_finds_what_the_training_loops_replace(task, functions, monkeypatch):
    def script():
        optimiser = torch.optim.SGD(model.parameters())
        while True:
            loss_of(next_batch()).backward()
            optimiser.step()

    monkeypatch.syspath_prepend(ROOT / "bench" / "training")
    with DEVICE:
        module = importlib.import_module(task.split()[0])
        built = (module.AUTOENCODERS[task] if task == "sae" else module).build(uses_ops=False, tiny=True)
        model, next_batch, loss_of, *_ = built
    if "eager" in task:
        model.set_experts_implementation("eager")
    gains = gains_in(profile_steps(script, 1, 1).nodes)
    assert {each.call.function for each in gains} == functions
    assert all("--shape 16x16 --k 2" in str(each.call) for each in gains if each.call.function == "moe_experts")


@pytest.mark.gpu
@pytest.mark.alone
def test_a_step_that_is_mostly_top_k_is_timed_as_such():
    def script():
        optimiser = torch.optim.SGD([torch.ones(1, device=DEVICE)])
        while True:
            (x + 1).topk(32)
            optimiser.step()

    x = torch.randn(4096, 32768, device=DEVICE)
    found = profile_steps(script, 3, 10)
    (gain,) = gains_in(found.nodes)
    assert 0.5 < gain.gpu_us / found.recorded_us < 1
    assert 0.8 < found.busy_us / found.wall_us < 1.1
    assert found.recorded_us == pytest.approx(10 * found.busy_us, rel=0.1)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_deepseek_v3_has_one_router_and_is_told_of_the_switch_for_its_experts(implementation, profile, tmp_path):
    (tmp_path / "moe.py").write_text(f"""if True:
        import torch, transformers
        from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
        sizes = dict(hidden_size=16, moe_intermediate_size=8, n_routed_experts=16, n_group=4, topk_group=2)
        sizes |= dict(num_experts_per_tok=3, experts_implementation="{implementation}")
        layer = DeepseekV3MoE(transformers.DeepseekV3Config(**sizes))
        optimiser = torch.optim.SGD(map(torch.nn.init.normal_, layer.parameters()), 0)
        while True:
            layer(torch.randn(1, 40, 16)).sum().backward()
            optimiser.step()
    """)
    status, output = profile("--steps 1 moe.py")
    router, experts = sorted(map(str, read_calls(tmp_path / "triton-ops-shapes.txt", parse_line)), reverse=True)
    assert router == "moe_route --shape 40x16 --k 3 --dtype float32 --score sigmoid --bias --groups 4 --top-groups 2"
    assert (status, experts.split()[0], "triton_ops.patch(model)" in output) == (0, "moe_experts", True)
