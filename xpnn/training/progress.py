"""Showing how training goes: a bar for a person, a few plain lines for a log."""

import math
import sys
import time

_LOG_LINES = 20
_LONGEST_SILENCE_SECONDS = 60
_BAR_DELAY_SECONDS = 0.5


def _describe(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in scores.items())


class Progress:
    """Shows nothing."""

    def on_steps(self, count: int) -> None:
        pass

    def on_epoch(self, epoch: int, scores: dict[str, float]) -> None:
        pass

    def close(self) -> None:
        pass


class _Lines(Progress):
    """Always reports the last epoch that finished, and others at even intervals."""

    def __init__(self, epochs: int) -> None:
        self._epochs, self._every = epochs, math.ceil(epochs / _LOG_LINES)
        self._unreported: tuple[int, dict[str, float]] | None = None
        self._reported_at = time.monotonic()

    def on_epoch(self, epoch: int, scores: dict[str, float]) -> None:
        self._unreported = epoch, scores
        silence = time.monotonic() - self._reported_at
        if epoch % self._every == 0 or silence > _LONGEST_SILENCE_SECONDS:
            self._report()

    def _report(self) -> None:
        if self._unreported is not None:
            epoch, scores = self._unreported
            print(f"epoch {epoch}/{self._epochs}  {_describe(scores)}", flush=True)
            self._unreported, self._reported_at = None, time.monotonic()

    def close(self) -> None:
        self._report()


class _Bar(_Lines):
    """Appears only if the work lasts, and gives way to the last line."""

    def __init__(self, epochs: int, steps: int | None) -> None:
        from tqdm.auto import tqdm

        super().__init__(epochs)
        self._bar = tqdm(
            desc=f"epoch 1/{epochs}",
            total=steps,
            unit="step",
            unit_scale=True,
            delay=_BAR_DELAY_SECONDS,
            leave=False,
            dynamic_ncols=True,
        )

    def on_steps(self, count: int) -> None:
        self._bar.update(count)

    def on_epoch(self, epoch: int, scores: dict[str, float]) -> None:
        self._unreported = epoch, scores
        current = min(epoch + 1, self._epochs)
        self._bar.set_description_str(f"epoch {current}/{self._epochs}", refresh=False)
        self._bar.set_postfix_str(_describe(scores), refresh=False)

    def close(self) -> None:
        self._bar.close()
        super().close()


def make_progress(verbose: bool, epochs: int, steps_an_epoch: int | None) -> Progress:
    if not verbose:
        return Progress()
    if "ipykernel" in sys.modules or (sys.stdout.isatty() and sys.stderr.isatty()):
        return _Bar(epochs, steps_an_epoch and steps_an_epoch * epochs)
    return _Lines(epochs)
