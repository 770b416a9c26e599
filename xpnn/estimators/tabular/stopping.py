"""Choosing a member's weights, and when to stop, by its loss on held-out rows."""

import math
from typing import NamedTuple

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.estimators.tabular.member import Member
from xpnn.layers.tree import parameters_of

CHECKS = 24
"""About how many a whole training has."""

TEMPERS = 1, 0.8, 0.64, 0.5, 0.3, 0
"""A member grows too sure before it stops learning, so it is judged at its best of these."""

_MEMORY = 0.7  # of the running mean, from one of `CHECKS` to the next
_PATIENCE = 0.2  # of a whole training


class Slack(NamedTuple):
    """By how much a later loss may be higher and still win.

    An ensemble averages away some of what each member has overfitted, and a few held-out rows
    are a noisy judge. So it gains from members that train a little too long.
    """

    share: float = 0.0
    total: float = 0.0
    """Over all the held-out rows: about what luck is worth."""


NO_SLACK = Slack()


class Keeper:
    """Keeps a running mean of one member's weights, and the best such mean so far."""

    def __init__(self, member: Member, checks: int, slack: Slack) -> None:
        self._member, self._parameters = member, parameters_of([member])
        self._memory, self._patience = _MEMORY ** (CHECKS / checks), max(_PATIENCE * checks, 2)
        self._slack, self._least, self._waited = slack, math.inf, 0
        self._best, self._temper = self._copy(), 0.0
        self._mean: list[Array] = []

    def _copy(self) -> list[Array]:
        return [parameter.value.copy() for parameter in self._parameters]

    def _put(self, arrays: list[Array]) -> None:
        for parameter, array in zip(self._parameters, arrays, strict=True):
            parameter.value[...] = array

    def put_mean(self, is_last: bool) -> None:
        """Until `judge`. At the end the rate has fallen to zero, which does the mean's work."""
        self._own, kept = self._copy(), 0 if is_last else self._memory
        pairs = zip(self._mean or self._own, self._own, strict=True)
        self._mean = [kept * mean + (1 - kept) * own for mean, own in pairs]
        self._put(self._mean)

    def judge(self, losses: np.ndarray) -> None:
        """One for each of `TEMPERS`."""
        self._waited += 1
        loss, gain = losses.min(), max(losses[-1] - self._least, 0)
        slack = self._slack.share * min(self._least, 2 * gain) + min(self._slack.total, gain / 30)
        if loss <= self._least + slack:
            # The best of many checks gains a little by luck alone, so a small gain is doubted.
            proof = (losses[-1] - loss) ** 2
            trust = proof / (proof + self._slack.total**2) if proof else 0
            self._best, self._temper = self._mean, float(trust * TEMPERS[losses.argmin()])
            self._least, self._waited = min(loss, self._least), 0
        self._put(self._own)

    @property
    def is_done(self) -> bool:
        return self._waited >= self._patience

    def put_best(self) -> None:
        self._put(self._best)
        for parameter in self._member.named_parameters().values():  # the head's
            parameter.value[...] *= self._temper
