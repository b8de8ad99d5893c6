"""The choice of a winner, on a bench with scripted times."""

import itertools

import pytest

from triton_ops.tuning.sweeps.search import search
from triton_ops.tuning.sweeps.worker import Failure
from triton_ops.tuning.timing import Timing


class ScriptedBench:
    """`times[config]` holds a time, a list of samples or a failure for each kind. `randn` stands for any other."""

    def __init__(self, times):
        self.times = {config: each if isinstance(each, dict) else {"randn": each} for config, each in times.items()}
        self.checked = set()

    def prepare(self, kind):
        self.kind = kind

    def _script(self, config):
        return self.times[config].get(self.kind, self.times[config]["randn"])

    def check(self, config):
        if isinstance(self._script(config), str):
            raise Failure(self._script(config))
        self.checked.add((config, self.kind))

    def time(self, configs, replays):
        assert all((config, self.kind) in self.checked for config in configs)
        scripts = [self._script(config) for config in configs]
        return [each() if callable(each) else each if isinstance(each, list) else [each] * replays for each in scripts]


def outcome_of(times, **keywords):
    return search(list(times), ["constant", "ascending"], ScriptedBench(times), **keywords)


def test_the_fastest_wins_with_its_timing_and_the_defaults():
    outcome = outcome_of({"default": 10, "slow": 12, "fast": 8, "fastest": 7})
    assert (outcome.winner, outcome.timing.us, outcome.default_timing.us) == ("fastest", 7, 10)
    assert outcome.complete


@pytest.mark.parametrize("rival", [9.9, [8, 9, 10, 7, 11]], ids=["under the floor", "noisy"])
def test_a_gain_within_noise_keeps_the_default(rival):
    outcome = outcome_of({"default": 10, "rival": rival})
    assert (outcome.winner, outcome.timing) == ("default", Timing(10, 0.1))


def test_a_lucky_first_time_does_not_win():
    times = itertools.chain([5], itertools.repeat(10))
    assert outcome_of({"default": 10, "lucky": lambda: [next(times)], "steady": 9}).winner == "steady"


def test_a_config_that_collapses_on_hard_data_does_not_win():
    fragile = {f"fragile {number}": {"randn": 5, "ascending": 40} for number in range(6)}
    outcome = outcome_of({"default": {"randn": 10, "ascending": 20}, **fragile, "sound": {"randn": 9, "ascending": 21}})
    assert outcome.winner == "sound"
    assert outcome.collapses == dict.fromkeys(fragile, "takes 2.00 times as long as the default on ascending data")


def test_a_config_that_is_wrong_on_any_data_does_not_win():
    outcome = outcome_of({"default": 10, "broken": "crashed", "subtle": {"randn": 1, "constant": "was wrong"}})
    assert outcome.winner == "default"
    assert outcome.failures == {"broken": "crashed", "subtle": "was wrong"}


def test_a_config_that_fails_only_when_timed_is_found():
    def hang():
        raise Failure("hung")

    outcome = outcome_of({"default": 10, "flaky": hang, "fast": 8})
    assert (outcome.winner, outcome.failures) == ("fast", {"flaky": "hung"})


def test_where_the_default_fails_the_fastest_other_wins():
    outcome = outcome_of({"default": "did not compile", "slow": 30, "slower": 40})
    assert (outcome.winner, outcome.timing.us, outcome.default_timing) == ("slow", 30, None)


def test_where_all_fail_there_is_no_timing():
    assert outcome_of({"default": "crashed", "other": "crashed"}).timing is None
    assert outcome_of({"default": {"randn": 9, "constant": "x"}, "b": {"randn": 5, "ascending": "x"}}).timing is None


def test_a_search_cut_short_gives_the_best_so_far():
    outcome = outcome_of({"default": 10, "early": 9, "late": 5}, may_try=lambda config: config != "late")
    assert (outcome.winner, outcome.complete) == ("early", False)
