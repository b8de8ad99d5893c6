"""Whatever a script does around its step, `triton-ops profile` stops it, and reports once on the terminal."""

import re
from pathlib import Path

import pytest

from tests.support import run_python

SET_UP = """
import io, multiprocessing, os, sys, threading, time, torch
from concurrent.futures import ThreadPoolExecutor
x = torch.randn(4, 30, requires_grad=True)
optimiser = torch.optim.SGD([x])
def step():
    x.topk(3).values.sum().backward()
    optimiser.step()
def train(steps=50):
    for _ in range(steps):
        step()
def in_a(kind, target):
    (worker := kind(target=target)).start()
    worker.join()
Process = multiprocessing.get_context("fork").Process
"""
PROFILED = {
    "bare except": "for _ in range(50):\n try: step()\n except: pass",
    "kept exception": "kept = []\nfor _ in range(50):\n try: step()\n except BaseException as e: kept.append(e)",
    "exit on error": "try: train()\nexcept: sys.exit(3)",
    "stdout replaced": "sys.stdout = io.StringIO()\ntrain()",
    "stdout closed": "sys.stdout.close()\ntrain()",
    "in a thread": "in_a(threading.Thread, train)",
    "a thread a step": "for _ in range(50): in_a(threading.Thread, step)",
    "in a pool": "with ThreadPoolExecutor(2) as pool:\n for _ in range(50): pool.submit(step).result()",
    "in a child": "in_a(Process, train)",
    "in a child too": "for _ in range(50):\n step()\n in_a(Process, train)",
    "forked": "step()\nif os.fork():\n os.wait()\n train()\nelse:\n train()\n sys.exit()",
    "a profiler before": "with torch.profiler.profile(): x.sum()\ntrain()",
}
SCHEDULE = "schedule=torch.profiler.schedule(wait={}, warmup=1, active=2)"
WITH_PROFILER = "with torch.profiler.profile({}) as own:\n for _ in range(50):\n  step()\n  own.step()"
REFUSED = {
    **{
        name: (WITH_PROFILER.format(SCHEDULE.format(wait)), "runs torch's profiler")
        for name, wait in (("at once", 0), ("later", 2))
    },
    "throughout": (WITH_PROFILER.format(""), "runs torch's profiler"),
    "optimiser apart": (
        "for _ in range(50):\n x.topk(3).values.sum().backward()\n in_a(threading.Thread, optimiser.step)",
        "in which no backward pass was seen",
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each script's status and output. Their processes are forked from one, so that torch is imported only once."""
    driver = """if True:
        import os, signal, sys, torch._dynamo
        from triton_ops.tools.cli.main import main
        for script in sys.argv[1:]:
            if not (child := os.fork()):
                signal.alarm(60)
                os.chdir(os.path.dirname(script))
                for descriptor in (1, 2):
                    os.dup2(os.open(script + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
                sys.argv = ["triton-ops", "profile", script]
                sys.exit(main())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """
    folder, bodies = tmp_path_factory.mktemp("scripts"), PROFILED | {name: each[0] for name, each in REFUSED.items()}
    scripts = {name: folder / f"{number}.py" for number, name in enumerate(bodies)}
    for name, script in scripts.items():
        script.write_text(f"{SET_UP}{bodies[name]}\nopen(__file__ + '.end', 'w')\n")
    statuses = run_python("-c", driver, *scripts.values(), CUDA_VISIBLE_DEVICES="").stdout.split()
    return {
        name: (int(status), Path(f"{script}.log").read_text(), Path(f"{script}.end").exists())
        for (name, script), status in zip(scripts.items(), statuses, strict=True)
    }


def test_each_script_is_stopped_and_gets_one_profile_or_one_refusal(outcomes):
    """In one test, because each worker would otherwise run all the scripts."""
    for name, (status, output, has_ended) in outcomes.items():
        assert (has_ended, "Traceback" in output) == (False, False), (name, output)
        calls = re.findall(r"topk --shape 4x30 --k 3 --dtype float32 +(\S+)", output)
        if name in PROFILED:
            assert (status, calls) == (0, ["1"]), (name, output)
        else:
            assert (status, calls, output.count(REFUSED[name][1])) == (1, [], 1), (name, output)
