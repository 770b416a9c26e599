"""A variational autoencoder, which squeezes a digit into two numbers and draws new digits."""

import numpy as np
from common import Example

import xpnn
from xpnn import FCLayer


class VAE(xpnn.BaseLayer):
    def __init__(self):
        self.encode = [FCLayer(64, 128), FCLayer(128, 4)]
        self.decode = [FCLayer(2, 128), FCLayer(128, 64)]

    def logits(self, code):
        return self.decode[1](xpnn.relu(self.decode[0](code)))

    def forward(self, x):
        mean, log_var = np.split(self.encode[1](xpnn.relu(self.encode[0](x))), 2, axis=-1)
        code = mean + np.exp(log_var / 2) * xpnn.random.normal(mean.shape)
        return self.logits(code), mean, log_var


def negative_elbo(x, outputs):
    logits, mean, log_var = outputs
    error = (xpnn.softplus(logits) - x * logits).sum(-1)
    return error + 0.5 * (mean**2 + np.exp(log_var) - log_var - 1).sum(-1)


example = Example(__doc__)
x, _, x_test, y_test = xpnn.datasets.load_digits()
x, x_test = (x > 0.5).astype(float), (x_test > 0.5).astype(float)

vae = VAE()
net = xpnn.Network([vae], loss=negative_elbo, seed=0)
net.fit(x, x, 60 if example.small else 200, 64, optimizer=xpnn.Adam(3e-3), verbose=False)
print(f"nats a test digit, at most: {net.evaluate(x_test, x_test):.1f}")
ink = x.mean(axis=0).clip(1e-3, 1 - 1e-3)
alone = -np.log(np.where(x_test, ink, 1 - ink)).sum(-1).mean()
print(f"nats with independent pixels: {alone:.1f}")

left, right = example.axes(2)
_, codes, _ = net.predict(x_test)
left.scatter(*codes.T, c=y_test, cmap="tab10", s=10)
left.set_title("The codes of the test digits")
grid = np.mgrid[-2:2:8j, -2:2:8j].reshape(2, -1).T
drawn = xpnn.sigmoid(vae.logits(grid)).reshape(8, 8, 8, 8)
right.imshow(np.hstack(np.hstack(drawn)), cmap="gray_r")
right.set(title="Digits drawn from a grid of codes", xticks=[], yticks=[])
example.save()
