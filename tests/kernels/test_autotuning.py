"""The choice between a team and one thread, on made-up timings."""

import pytest

from xpnn_kernels.cpu.autotuning import Autotuner


def total_time(autotuner, runs, together, alone, share_of_core=1.0):
    total = 0
    for _ in range(runs):
        seconds = together if autotuner.together else alone
        autotuner.note(10, seconds, seconds * (share_of_core if autotuner.together else 1))
        total += seconds
    return total


@pytest.mark.parametrize("run_seconds", [1e-4, 1e-2, 1])
@pytest.mark.parametrize(("together", "alone"), [(1, 2), (1.5, 1), (4, 1)])
def test_it_costs_little_more_than_the_faster_way(together, alone, run_seconds):
    runs = max(int(30 / run_seconds), 500)
    taken = total_time(Autotuner(), runs, together * run_seconds, alone * run_seconds)
    assert taken < 1.06 * runs * run_seconds


def test_it_leaves_crowded_cores_at_once_and_comes_back_when_they_are_free():
    autotuner = Autotuner()
    assert total_time(autotuner, 30, 0.04, 0.01, share_of_core=0.5) < 1.3 * 30 * 0.01
    total_time(autotuner, 500, 0.005, 0.01)
    assert total_time(autotuner, 500, 0.005, 0.01) < 1.05 * 500 * 0.005


@pytest.mark.parametrize("starts_together", [True, False])
def test_trying_the_slower_way_takes_a_small_part_of_a_long_run(starts_together):
    autotuner, total = Autotuner(starts_together), 0
    for _ in range(5):
        left = 10_000
        while left:
            steps, pace = autotuner.cut(left), 1e-4 if autotuner.together else 2e-4
            autotuner.note(steps, steps * pace, steps * pace)
            left, total = left - steps, total + steps * pace
    assert total < 1.01 * 5


def test_a_team_that_lost_narrowly_is_soon_tried_again():
    """BLAS's threads spin for a tenth of a second after a user's own NumPy call."""
    autotuner = Autotuner(together=False)
    total_time(autotuner, 100, 0.0011, 0.001)
    assert total_time(autotuner, 500, 0.0005, 0.001) < 1.35 * 500 * 0.0005


def test_a_long_step_is_not_soon_tried_alone():
    autotuner = Autotuner()
    for _ in range(7):
        autotuner.note(1, 0.2, 0.2)
        assert autotuner.together


@pytest.mark.parametrize(("seconds", "is_brief"), [(20e-6, True), (200e-6, False)])
def test_only_a_brief_step_goes_untimed(seconds, is_brief):
    autotuner = Autotuner(together=False)
    autotuner.note(1000, 1000 * seconds, 1000 * seconds)
    assert autotuner.is_brief == is_brief
