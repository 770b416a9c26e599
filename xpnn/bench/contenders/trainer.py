"""What the benchmark asks of a contender."""

from abc import ABC, abstractmethod

from xpnn.bench.problem import Parameters, Problem


class Trainer(ABC):
    """Trains a problem's network from its initial parameters.

    A library that cannot express the problem exactly keeps the nearest one it can as `problem`,
    and says in `notes` how it differs.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes: list[str] = []

    def compile(self) -> None:  # noqa: B027  (most have nothing to compile)
        """Make the code that `train` will need, and leave the weights as they are."""

    @abstractmethod
    def train(self, epochs: int) -> None:
        """Go on from the last call, and return only when all the work is done."""

    @abstractmethod
    def parameters(self) -> Parameters:
        """The current weights and biases, as NumPy arrays."""
