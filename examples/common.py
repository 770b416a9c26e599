"""What the examples share: their flags, their pictures, and a stack of dense layers."""

import argparse
import sys
from itertools import pairwise
from pathlib import Path

from matplotlib.figure import Figure

from xpnn import ActivationLayer, FCLayer


class Example:
    """Reads the command line, and saves a picture that is named after the script."""

    def __init__(self, description, **flags):
        """`flags` are the script's own, as name=(default, help)."""
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--small", action="store_true", help="do less, in a few seconds")
        parser.add_argument("--out", type=Path, default=Path(), help="the folder for the picture")
        for name, (default, help_text) in flags.items():
            parser.add_argument(f"--{name}", type=type(default), default=default, help=help_text)
        options = self.options = parser.parse_args()
        self.small = options.small
        self._path = options.out / Path(sys.argv[0]).with_suffix(".png").name
        options.out.mkdir(parents=True, exist_ok=True)

    def axes(self, panels=1):
        """Axes side by side, or just the one."""
        self._figure = Figure(figsize=(5.2 * panels, 4.4), layout="constrained")
        return self._figure.subplots(1, panels)

    def save(self):
        self._figure.savefig(self._path, dpi=120)
        print(f"Saved {self._path}")


def dense(widths, activation):
    """Fully connected layers of these widths, input first, with the activation between them."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [FCLayer(inputs, outputs), ActivationLayer(activation)]
    return layers[:-1]
