"""Deep Q-learning balances a pole on a cart, which it may push left or right."""

import numpy as np
from common import Example, dense

import xpnn

DISCOUNT, LONGEST = 0.98, 200


def push(state, action):
    """The cart's place and speed and the pole's angle and spin, 0.02 s on; and if it has fallen."""
    place, speed, angle, spin = state
    force = (20 * action - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - force * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
    change = np.array([speed, force - turn * np.cos(angle) / 22, spin, turn])
    return state + 0.02 * change, abs(place) > 2.4 or abs(angle) > 0.21


def bellman_error(seen, values):
    """Each step upright is worth 1. `target` is read here, but not trained."""
    goal = 1 + DISCOUNT * (1 - seen["fell"]) * target(seen["after"]).max(axis=1)
    return (values[np.arange(len(values)), seen["action"]] - goal) ** 2


def play(chance):
    """One episode, with this chance of a random action. Yields each step."""
    state = random.uniform(-0.05, 0.05, 4)
    for _ in range(LONGEST):
        is_random = random.random() < chance
        action = random.integers(2) if is_random else net.predict(state[None]).argmax()
        after, fell = push(state, action)
        yield state, action, after, fell
        if fell:
            break
        state = after


example = Example(__doc__)
random = np.random.default_rng(0)
net = xpnn.Network(dense([4, 64, 64, 2], "relu"), loss=bellman_error, seed=0)
target = xpnn.Network(dense([4, 64, 64, 2], "relu"), seed=0)
steps, lengths = 10_000 if example.small else 30_000, []
optimizer = xpnn.Adam(xpnn.CosineDecay(2e-3, steps))
states, afters = np.zeros((2, steps + LONGEST, 4))
actions, falls = np.zeros((2, steps + LONGEST), int)

while (start := net.steps_done) < steps:
    for now, seen in enumerate(play(max(0.05, 1 - 3 * start / steps)), start):
        states[now], actions[now], afters[now], falls[now] = seen
        rows = random.integers(now + 1, size=64)
        batch = {"action": actions[rows], "after": afters[rows], "fell": falls[rows]}
        net.step(states[rows], batch, optimizer)
        if now % 100 == 0:
            for ours, theirs in zip(net.layers[::2], target.layers[::2], strict=True):
                theirs.weights, theirs.bias = ours.weights, ours.bias
    lengths.append(net.steps_done - start)

for name, chance in (("at random", 1), ("as learnt", 0)):
    print(f"steps upright {name}: {np.mean([len(list(play(chance))) for _ in range(10)]):.0f}")
ax = example.axes()
ax.plot(lengths)
ax.set(xlabel="episode", ylabel=f"steps upright, of at most {LONGEST}")
example.save()
