"""The benchmark's stopwatch, with clocks that only the test moves."""

import sys

import pytest

from benchmarks.race import race

LEARNER = """
import itertools, time
from benchmarks.trial import steps_per_second
now = 0.0
time.perf_counter = lambda: now
report = steps_per_second({{"settings": {{}}}})
now += {setup}
for step in itertools.count(100, 100):
    now += 100 / {rate}
    print("a library's chatter", end="")
    report(step, None)
"""


def learner(**numbers):
    return [sys.executable, "-c", LEARNER.format(**numbers)]


def test_the_rate_leaves_out_the_start_however_seldom_a_learner_reports():
    paces = race({"quick": learner(setup=20, rate=1000), "slow": learner(setup=0, rate=50)}, 3)
    assert paces["quick"] == pytest.approx((1000, 21.1))
    assert paces["slow"] == pytest.approx((50, 22))


def test_a_learner_that_fails_shows_its_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        race({"sound": learner(setup=0, rate=1000), "broken": learner(setup=0, rate=0)}, 1)
