"""A network that PyTorch trained on the digits 0 to 4 is fine-tuned in xpnn on 5 to 9."""

import numpy as np
import torch
from common import Example, dense
from torch import nn

import xpnn

example = Example(__doc__)
x, y, x_test, y_test = xpnn.datasets.load_digits()

# This stands in for a model that you have downloaded.
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 5)
)
inputs, labels = torch.tensor(x[y < 5]).float(), torch.tensor(y[y < 5]).long()
sgd = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(100):
    sgd.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    sgd.step()

net = xpnn.Network(dense([64, 128, 64, 5], "relu"), loss="cross_entropy", seed=0)
for ours, theirs in zip(net.layers[::2], model[::2], strict=True):
    ours.weights, ours.bias = theirs.weight.T, theirs.bias  # PyTorch's are (outputs, inputs)
difference = abs(net.predict(inputs) - model(inputs).detach().numpy()).max()
print(f"largest difference from PyTorch's logits: {difference:.1e}")

# First the new head learns alone. Then the body follows, at a tenth of the rate.
body = [net.layers[0], net.layers[2]]
net.layers[-1] = xpnn.FCLayer(64, 5)
new, new_test = (x[y >= 5], y[y >= 5] - 5), (x_test[y_test >= 5], y_test[y_test >= 5] - 5)
loaded, histories = body[0].weights.copy(), {}
for stage, is_trained in (("a new head", False), ("fine-tuning", True)):
    for layer in body:
        layer.trainable, layer.lr_scale = is_trained, 0.1
    epochs, optimizer = 20 if example.small else 60, xpnn.Adam(0.01)
    histories[stage] = net.fit(*new, epochs, optimizer=optimizer, verbose=False)
    print(f"test accuracy after {stage}: {net.evaluate(*new_test, metric='accuracy'):.3f}")
    print(f"first layer's change after {stage}: {np.abs(body[0].weights - loaded).max():.2g}")

xpnn.plot.learning_curves(histories, ax=example.axes())
example.save()
