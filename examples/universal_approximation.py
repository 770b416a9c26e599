"""One hidden layer approximates a continuous function, with an error of O(width ** -1/2)."""

import numpy as np
from common import Example, dense

import xpnn


def target(x):
    return np.sin(2 * x) + 0.5 * np.cos(5 * x)


example = Example(__doc__)
x = np.linspace(-3, 3, 512)[:, None]
x_test = np.random.default_rng(0).uniform(-3, 3, (300, 1))
widths = np.array([1, 4, 16, 64] if example.small else [1, 2, 4, 8, 16, 32, 64, 128])
epochs = 1500 if example.small else 6000

nets, errors = {}, []
for width in widths:
    net = nets[width] = xpnn.Network(dense([1, width, 1], "tanh"), loss="mse", seed=0)
    optimizer = xpnn.Adam(xpnn.CosineDecay(0.02, steps=epochs * len(x) // 32))
    net.fit(x, target(x), epochs, batch_size=32, optimizer=optimizer, verbose=False)
    errors.append(net.evaluate(x_test, target(x_test)) ** 0.5)
    print(f"RMS error at width {width}: {errors[-1]:.4f}")
print(f"measured exponent: {np.polyfit(np.log(widths), np.log(errors), 1)[0]:.2f}")
print("Barron's exponent: -0.50")

left, right = example.axes(2)
xpnn.plot.fit({f"width {n}": nets[n] for n in (1, 4, 64)}, x_test, target(x_test), ax=left)
right.loglog(widths, errors, "o-", label="measured")
right.loglog(widths, errors[0] / np.sqrt(widths), "--", label="Barron's rate, from width 1")
right.set(xlabel="hidden units", ylabel="RMS error on unseen points")
right.legend()
example.save()
