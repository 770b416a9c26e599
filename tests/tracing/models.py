"""Layers and losses with no derivative written."""

import numpy as np

import xpnn
from xpnn import BaseLayer, FCLayer


class Function(BaseLayer):
    def __init__(self, function, **layers):
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


class Dense(BaseLayer):
    def __init__(self, weights):
        self.add_parameter("weights", weights)
        self.add_parameter("bias", np.zeros(len(weights[0])))

    def forward(self, x):
        return x @ self.weights + self.bias


class Chain(BaseLayer):
    def __init__(self, *layers):
        self.layers = list(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class VAE(BaseLayer):
    def __init__(self, size=4, hidden=6, code=2):
        self.encode, self.heads = FCLayer(size, hidden), FCLayer(hidden, 2 * code)
        self.decode = [FCLayer(code, hidden), FCLayer(hidden, size)]
        self.add_parameter("gain", np.ones(code))

    def forward(self, x):
        mean, log_var = np.split(self.heads(xpnn.relu(self.encode(x))), 2, axis=-1)
        z = mean + np.exp(log_var / 2) * xpnn.random.normal(mean.shape) if self.training else mean
        return self.decode[1](xpnn.relu(self.decode[0](z * self.gain))), mean, log_var


def elbo(x, outputs):
    logits, mean, log_var = outputs
    error = (xpnn.softplus(logits) - x * logits).sum(-1)
    return error + 0.5 * (mean**2 + np.exp(log_var) - log_var - 1).sum(-1)


class Towers(BaseLayer):
    def __init__(self):
        self.users, self.items = xpnn.Embedding(5, 3), xpnn.Embedding(7, 3)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(-1)


def squared(y, outputs):
    return ((outputs - y) ** 2).reshape(len(y), -1).mean(axis=1)
