"""A network learns a damped spring's motion from its equation, with no measurements.

The equation is u'' + 2 d u' + w^2 u = 0, from u = 1 at rest.
"""

import numpy as np
from common import Example, dense

import xpnn

DAMPING, FREQUENCY, DURATION = 0.3, 3.0, 4.0

example = Example(__doc__)
net = xpnn.Network(dense([1, 32, 32, 1], "tanh"), seed=0)


def position(t):
    """Whatever the network gives, this starts at 1 and at rest."""
    return 1 + np.tanh(t) ** 2 * net(t - DURATION / 2)


speed = xpnn.grad(position)
acceleration = xpnn.grad(speed)


def residual(t, outputs):
    return (acceleration(t) + 2 * DAMPING * speed(t) + FREQUENCY**2 * position(t)) ** 2


t = np.linspace(0, DURATION, 256)[:, None]
epochs = 1000 if example.small else 4000
net.set_loss(residual)
optimizer = xpnn.Adam(xpnn.CosineDecay(0.01, steps=4 * epochs))
net.fit(t, t, epochs, batch_size=64, optimizer=optimizer, verbose=False)

rate = np.sqrt(FREQUENCY**2 - DAMPING**2)
exact = np.exp(-DAMPING * t) * (np.cos(rate * t) + DAMPING / rate * np.sin(rate * t))
print(f"largest error: {abs(position(t) - exact).max():.2g}")

ax = example.axes()
ax.plot(t, exact, linewidth=5, color="0.8", label="exact")
ax.plot(t, position(t), label="learnt from the equation")
ax.set(xlabel="time", ylabel="position")
ax.legend()
example.save()
