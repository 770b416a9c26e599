"""A recommender with a tower for users and one for items. It can rate items that are new to it."""

import numpy as np
from common import Example

import xpnn
from xpnn import FCLayer

USERS, ITEMS, TRAITS = 200, 500, 12


class TwoTowers(xpnn.BaseLayer):
    def __init__(self):
        self.users = xpnn.Embedding(USERS, 8).scale_weights(0.1)
        self.items = [FCLayer(TRAITS, 32), FCLayer(32, 8)]

    def forward(self, user, item):
        """A user is a number, and an item is a row of traits."""
        return (self.users(user) * self.items[1](xpnn.relu(self.items[0](item)))).sum(-1)


example = Example(__doc__)
random = np.random.default_rng(0)
traits = random.normal(size=(ITEMS, TRAITS))
genres = np.tanh(traits @ random.normal(size=(TRAITS, 4)) / 3)
liking = random.normal(size=(USERS, 4)) @ genres.T

# Noisy ratings, of all but the last 100 items.
users, items = random.integers(USERS, size=10_000), random.integers(ITEMS - 100, size=10_000)
ratings = liking[users, items] + random.normal(0, 0.3, 10_000)
net = xpnn.Network([TwoTowers()], loss="mse", seed=0)
x, epochs = {"user": users, "item": traits[items]}, 20 if example.small else 50
net.fit(x, ratings, epochs, batch_size=100, optimizer=xpnn.Adam(5e-3), verbose=False)

users, items = np.mgrid[:USERS, ITEMS - 100 : ITEMS].reshape(2, -1)
guessed = net.predict({"user": users, "item": traits[items]}).reshape(USERS, 100)
true = liking[:, -100:]
hits = true[np.arange(USERS), guessed.argmax(axis=1)] >= np.quantile(true, 0.9, axis=1)
print(f"share of users offered a new item from their best tenth: {hits.mean():.2f}")

ax = example.axes()
ax.scatter(true[:20], guessed[:20], s=4)
ax.set(xlabel="true liking", ylabel="predicted", title="Items that nobody has rated")
example.save()
