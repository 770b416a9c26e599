"""How a step's time holds up: more rows, more layers, late epochs, and a neighbour on the cores.

python bench/scaling.py
"""

import multiprocessing
import statistics
import time
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from xpnn import ActivationLayer, FCLayer, Network

SHAPES = {
    "tabular": ((8, 64, 64, 1), 32),
    "default": ((784, 100, 10), 200),
    "medium": ((784, 256, 128, 10), 128),
}


def epoch_timer(widths, batch, steps=200):
    random = np.random.default_rng(0)
    x, y = (random.random((steps * batch, width), np.float32) for width in (widths[0], widths[-1]))
    layers = [
        layer for pair in pairwise(widths) for layer in (FCLayer(*pair), ActivationLayer("relu"))
    ]
    net = Network(layers[:-1], "mse", device="cpu", seed=0)

    def seconds(epochs=1):
        start = time.perf_counter()
        net.fit(x, y, epochs, batch, verbose=False)
        return (time.perf_counter() - start) / epochs

    seconds()
    return seconds


def sustained(timer, seconds=1.5):
    """The mean time of an epoch."""
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        times.append(timer(5))
    return statistics.mean(times)


def neighbour(shape, ready):
    timer = epoch_timer(*shape)
    ready.set()
    while True:
        timer(5)


def main():
    for name, shape in SHAPES.items():
        with threadpool_limits(1):
            alone = sustained(epoch_timer(*shape))
        together = sustained(epoch_timer(*shape))
        context = multiprocessing.get_context("spawn")
        ready = context.Event()
        other = context.Process(target=neighbour, args=(shape, ready), daemon=True)
        other.start()
        ready.wait()
        crowded = sustained(epoch_timer(*shape))
        other.terminate()
        other.join()
        print(
            f"{name}, over its one-thread time: all cores {together / alone:.2f}, "
            f"beside a second training {crowded / alone:.2f}"
        )

    with threadpool_limits(1):
        shallow, deep = (sustained(epoch_timer((64,) * (n + 1), 32), 0.5) for n in (5, 50))
        few, many = (sustained(epoch_timer(*SHAPES["tabular"], n), 0.5) for n in (1000, 10_000))
        timer = epoch_timer(*SHAPES["tabular"])
        early, _, late = timer(20), timer(1000), timer(20)
    print(f"ten times the layers: {deep / shallow:.1f} times the time")
    print(f"ten times the rows: {many / few:.1f} times the time")
    print(f"after 200,000 steps: {late / early:.2f} times the time")


if __name__ == "__main__":
    main()
