import pytest

from triton_ops.core.compat import spin_gpu
from triton_ops.tuning import timing


@pytest.mark.gpu
@pytest.mark.alone
def test_a_long_call_is_replayed_fewer_times_and_each_keeps_its_own_time(monkeypatch):
    monkeypatch.setattr(timing, "_LONG_REPLAY_US", 4000)
    monkeypatch.setattr(timing.Timing, "of", lambda samples: samples)
    calls = [lambda cycles=cycles: spin_gpu(cycles) for cycles in (10**5, 10**7, 10**6)]
    short, long, middle = timing.gpu_timings(calls, [()] * 2)
    assert (len(short), len(middle), len(long)) == (7, 7, 3)
    assert max(short) < min(middle) <= max(middle) < min(long)
    assert [len(each) for each in timing.gpu_timings(calls[1:2], [()] * 2)] == [3]
