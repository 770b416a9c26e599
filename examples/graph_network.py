"""A graph convolutional network finds communities from five labelled nodes in each."""

import numpy as np
from common import Example

import xpnn
from xpnn import FCLayer

NODES, GROUPS, FEATURES = 400, 4, 16


class GCN(xpnn.BaseLayer):
    def __init__(self, links):
        degrees = links.sum(axis=1)
        self.mixing = links / np.sqrt(np.outer(degrees, degrees))
        self.first, self.second = FCLayer(FEATURES, 16), FCLayer(16, GROUPS)

    def forward(self, nodes):
        return self.mixing @ self.second(xpnn.relu(self.mixing @ self.first(nodes)))


def labelled_cross_entropy(y, logits):
    """The row of y is all zeros for a node with no label."""
    return -(y * np.log(xpnn.softmax(logits))).sum() / y.sum()


example = Example(__doc__)
random = np.random.default_rng(0)
group = np.repeat(np.arange(GROUPS), NODES // GROUPS)
links = random.random((NODES, NODES)) < np.where(group[:, None] == group, 0.04, 0.003)
alone = np.eye(NODES, dtype=bool)
features = random.normal(0, 0.4, (GROUPS, FEATURES))[group] + random.normal(size=(NODES, FEATURES))
is_labelled = np.arange(NODES) % 20 == 0
y = xpnn.to_categorical(group) * is_labelled[:, None]

left, right = example.axes(2)
for name, graph in (("without links", alone), ("with links", links | links.T | alone)):
    net = xpnn.Network([GCN(graph)], loss=labelled_cross_entropy, seed=0)
    optimizer = xpnn.Adam(0.01, l2=0.01)
    for _ in range(100 if example.small else 300):
        net.step(features, y, optimizer)  # the whole graph, with its nodes in order
    logits = net.predict(features)
    print(f"accuracy {name}: {np.mean((logits.argmax(axis=1) == group)[~is_labelled]):.2f}")

left.imshow(graph, cmap="gray_r")
left.set_title("The links")
right.imshow(xpnn.softmax(logits), aspect="auto", interpolation="none")
right.set(title="The probabilities found", xlabel="community", ylabel="node", xticks=range(GROUPS))
example.save()
