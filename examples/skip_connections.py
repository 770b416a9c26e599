"""How large the gradient is at each depth of a stack of sigmoid layers, with and without skips."""

import numpy as np
from common import Example

import xpnn
from xpnn import ActivationLayer, FCLayer, Residual

DEPTH, WIDTH = 30, 64

example = Example(__doc__)
random = np.random.default_rng(0)
x, y = random.normal(size=(2, 256, WIDTH))
ax = example.axes()

for name, has_skips in (("without skips", False), ("with skips", True)):
    dense = [FCLayer(WIDTH, WIDTH) for _ in range(DEPTH)]
    layers = []
    for layer in dense:
        pair = [ActivationLayer("sigmoid"), layer]
        layers += [Residual(pair)] if has_skips else pair
    xpnn.Network(layers, dtype="float64", device="cpu", seed=0)  # to seed the weights

    # One pass by hand, since a layer that works alone keeps its gradients for reading.
    output = x
    for layer in layers:
        output = layer.forward(output)
    error = xpnn.mse_deriv(y, output)
    for layer in reversed(layers):
        error = layer.backward(error)

    sizes = [np.linalg.norm(layer.gradients["weights"]) for layer in dense]
    print(f"first layer's gradient over the last's, {name}: {sizes[0] / sizes[-1]:.2g}")
    ax.semilogy(range(1, DEPTH + 1), sizes, marker=".", label=name)

ax.set(
    xlabel="layer", ylabel="norm of the weights' gradient", title="Skips keep the gradient alive"
)
ax.legend()
example.save()
