"""A generator learns to draw points on a ring, from a discriminator that tells them from real."""

import numpy as np
from common import Example, dense

import xpnn

BATCH = 128


def ring(count):
    angle, radius = random.uniform(0, 2 * np.pi, count), random.normal(2, 0.1, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


def detection(_, points):
    """The gradient goes back through the discriminator, but only the generator is trained."""
    return xpnn.softplus(-discriminator(points))


example = Example(__doc__)
random = np.random.default_rng(0)
generator = xpnn.Network(dense([4, 64, 64, 2], "relu"), loss=detection, seed=0)
discriminator = xpnn.Network(dense([2, 64, 64, 1], "relu"), loss="binary_cross_entropy", seed=1)

steps = 3000 if example.small else 20_000
optimizer = xpnn.Adam(xpnn.CosineDecay(2e-3, steps), betas=(0.5, 0.999))
is_real = np.repeat([1.0, 0.0], BATCH)
for _ in range(steps):
    noise = random.normal(size=(BATCH, 4))
    discriminator.step(np.vstack([ring(BATCH), generator(noise)]), is_real, optimizer)
    generator.step(noise, optimizer=optimizer)

points = generator(random.normal(size=(2000, 4)))
print(f"share within 0.3 of the ring: {np.mean(abs(np.hypot(*points.T) - 2) < 0.3):.2f}")
counts, _ = np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))
print(f"share in the emptiest eighth of it: {counts.min() / len(points):.3f}")

ax = example.axes()
ax.scatter(*ring(2000).T, s=4, color="0.7", label="real")
ax.scatter(*points.T, s=4, label="generated")
ax.set_aspect("equal")
ax.legend(loc="center")
example.save()
