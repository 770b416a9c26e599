"""XOR: no line parts its classes, so a perceptron fails where a hidden layer succeeds."""

import numpy as np
from common import Example, dense

import xpnn

example = Example(__doc__)
x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
gates = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "XOR": [0, 1, 1, 0]}
y = np.array(gates["XOR"])
left, middle, right = example.axes(3)

for gate, truth in gates.items():
    perceptron = xpnn.Perceptron().fit(x, truth)
    print(f"perceptron accuracy on {gate}: {perceptron.score(x, truth):.2f}")
xpnn.plot.decision_boundary(perceptron, x, y, ax=left).set_title("A perceptron")

nets, histories = {}, {}
for activation in ("tanh", "relu", "swish", "sigmoid"):
    net = nets[activation] = xpnn.Network(dense([2, 30, 1], activation), loss="mse", seed=0)
    epochs = 1000 if example.small else 2000
    histories[activation] = net.train(x, y, epochs, lr=0.02, verbose=False)
    print(f"{activation} accuracy on XOR: {np.mean((net.predict(x)[:, 0] > 0.5) == y):.2f}")
xpnn.plot.decision_boundary(nets["tanh"], x, y, ax=middle).set_title("A hidden layer of tanh")
xpnn.plot.learning_curves(histories, ax=right)
right.set(title="Activations compared", xscale="log", yscale="log", ylim=(1e-8, 3))
example.save()
