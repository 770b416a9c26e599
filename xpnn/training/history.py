"""What a `fit` call measured."""

from collections.abc import Iterable


class History:
    """One float an epoch for each of `curves`, such as "loss", "val_loss" and "val_accuracy"."""

    def __init__(self, names: Iterable[str]) -> None:
        self.curves: dict[str, list[float]] = {name: [] for name in names}

    @property
    def loss(self) -> list[float]:
        """The mean over each epoch's rows, as they were trained on."""
        return self.curves["loss"]

    @property
    def val_loss(self) -> list[float]:
        """Empty if there was no validation."""
        return self.curves.get("val_loss", [])

    def __getitem__(self, name: str) -> list[float]:
        return self.curves[name]

    def __repr__(self) -> str:
        last = "".join(f", {name}={curve[-1]:.4g}" for name, curve in self.curves.items() if curve)
        return f"History(epochs={len(self.loss)}{last})"
