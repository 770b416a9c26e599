"""Whether helper threads are paying their way."""

import math

# A team is timed over several of the system's time slices, to see whether it keeps its cores.
_WINDOW_SECONDS = {True: 0.02, False: 0.004}
_SHORTEST_WINDOW_SECONDS = 0.002
_FIRST_TRIAL_SECONDS = 0.04
_LONGEST_WAIT_SECONDS = 4.0
_SHARE_FOR_TRIALS = 0.04
_STEPS_BEFORE_TRIAL = 8
_BRIEF_SECONDS = 60e-6
_MARGIN = 0.95
_CLEAR_LOSS = 1.3
_CROWDED = 0.8


class Autotuner:
    """Times a program both with helpers and alone, and keeps to the faster way.

    Helpers lose when other programs hold the cores, or the cores are far apart. The slower way is
    tried again at growing intervals. Both do the same parts, so the results are the same.
    """

    def __init__(self, together: bool = True) -> None:
        self.together = together
        """How to do the next run."""
        self.is_brief = False
        """Whether one step is over too soon to repay handing it out, or timing it."""
        self._choice = together
        self._pace = {True: math.inf, False: math.inf}
        self._seconds = self._cpu_seconds = 0.0
        self._steps = 0
        self._interval = _FIRST_TRIAL_SECONDS
        self._until_trial = _FIRST_TRIAL_SECONDS if together else _WINDOW_SECONDS[False]

    def cut(self, steps: int) -> int:
        """How many of these to run before asking again. Trying a way should not take long."""
        if self.together == self._choice and self._pace[not self._choice] < math.inf:
            return steps
        pace = self._seconds / self._steps if self._steps else self._pace[self._choice]
        return min(steps, max(1, math.ceil(_WINDOW_SECONDS[False] / pace)))

    def note(self, steps: int, seconds: float, cpu_seconds: float) -> None:
        """Take in a run's length, and how much of it the calling thread had a core for."""
        self._steps += steps
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        is_losing = self._seconds > _CLEAR_LOSS * self._steps * self._pace[not self.together]
        if self._seconds >= (
            _SHORTEST_WINDOW_SECONDS if is_losing else _WINDOW_SECONDS[self.together]
        ):
            self._decide(self._seconds, is_crowded=self._cpu_seconds < _CROWDED * self._seconds)
            self._steps, self._seconds, self._cpu_seconds = 0, 0.0, 0.0

    def _decide(self, window: float, is_crowded: bool) -> None:
        choice, was_trial = self._choice, self.together != self._choice
        if choice and self._pace[True] == math.inf:  # a trial costs at least one slow step
            self._until_trial = max(self._until_trial, _STEPS_BEFORE_TRIAL * window / self._steps)
        self._pace[self.together] = window / self._steps
        self.is_brief = self._pace[False] < _BRIEF_SECONDS
        if self._pace[not choice] < _MARGIN * self._pace[choice]:
            self._choice = not choice
            self._interval = self._until_trial = _FIRST_TRIAL_SECONDS
        elif was_trial:
            longer = min(2 * self._interval, _LONGEST_WAIT_SECONDS)
            lost = window - self._steps * self._pace[choice]
            self._interval = self._until_trial = max(longer, lost / _SHARE_FOR_TRIALS)
        else:
            is_untried = self._pace[False] == math.inf
            self._until_trial = 0 if is_crowded and is_untried else self._until_trial - window
        self.together = self._choice if self._until_trial > 0 else not self._choice
