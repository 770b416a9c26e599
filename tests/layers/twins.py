"""Each built-in layer as PyTorch's own module, and the comparison of the two."""

import copy

import numpy as np

import xpnn
from tests.support import Spy, assert_close, in_parts, normal
from xpnn.layers.tree import walk

ROUNDINGS = 512


class Twin:
    """Runs in float64, from a copy of the layers' parameters."""

    def __init__(self, torch, layers):
        self.torch, self.modules, self.links = torch, [], []
        self.function = self._chain(layers)

    def __call__(self, x, training):
        for module in self.modules:
            module.train(training)
        self.x = self.torch.tensor(x, dtype=self.torch.float64, requires_grad=True)
        return self.function(self.x)

    def _chain(self, layers):
        functions = [self._function(layer) for layer in layers]

        def run(x):
            for function in functions:
                x = function(x)
            return x

        return run

    def _linked(self, layer, module, **names):
        """Each keyword is xpnn's name for one of the module's arrays; `.T` marks a transpose."""
        self.modules.append(module.double())
        for own, other in names.items():
            tensor = module.state_dict(keep_vars=True)[other.removesuffix(".T")]
            turn = np.transpose if other.endswith(".T") else np.asarray
            tensor.data.copy_(self.torch.tensor(turn(getattr(layer, own))))
            self.links.append((layer, own, tensor, turn))
        return module

    def _function(self, layer):
        nn, usual = self.torch.nn, {"weights": "weight", "bias": "bias"}
        match type(layer).__name__:
            case "FCLayer" | "DeclaredDense":
                dense = nn.Linear(*layer.weights.shape)
                return self._linked(layer, dense, weights="weight.T", bias="bias")
            case "ActivationLayer":
                return getattr(nn.functional, layer.name)
            case "Spy":
                return nn.Identity()
            case "Flatten":
                return nn.Flatten()
            case "Conv1D" | "Conv2D":
                return self._convolution(layer)
            case "MaxPool2D" | "AvgPool2D":
                return self._pool(layer)
            case "Upsample2D":
                return nn.Upsample(scale_factor=layer.size, mode=layer.mode)
            case "GlobalAvgPool":
                return lambda x: x.mean((2, 3) if x.ndim == 4 else 1)
            case "LayerNorm":
                return self._linked(layer, nn.LayerNorm(layer.size, layer.eps), **usual)
            case "BatchNorm":
                norm = nn.BatchNorm1d(layer.size, layer.eps, layer.momentum)
                running = {name: name for name in ("running_mean", "running_var")}
                self._linked(layer, norm, **usual, **running)
                return lambda x: norm(x.mT).mT if x.ndim == 3 else _as_rows(norm, x)
            case "Embedding":
                table = self._linked(layer, nn.Embedding(*layer.weights.shape), weights="weight")
                return lambda x: table(x.long())
            case "PositionEmbedding":
                table = self._linked(layer, nn.Embedding(*layer.weights.shape), weights="weight")
                return lambda x: x + table(self.torch.arange(x.shape[1]))
            case "MultiHeadAttention":
                return self._attention(layer)
            case "LSTM" | "GRU":
                return self._recurrent(layer)
            case "Residual":
                main, skip = self._chain(layer.layers), self._chain(layer.shortcut)
                return lambda x: main(x) + skip(x)
        raise TypeError(layer)

    def _padded(self, x, padding, size, stride, dilation=1, fill=0.0):
        """PyTorch names no causal padding, nor "same" with a stride. This is TensorFlow's rule."""
        sides, spans = np.array(x.shape[2:]), np.multiply(np.subtract(size, 1), dilation) + 1
        total = np.maximum((-(-sides // stride) - 1) * stride + spans - sides, 0)
        ends = [[spans - 1, 0]] if padding == "causal" else np.c_[total // 2, total - total // 2]
        return self.torch.nn.functional.pad(x, np.ravel(ends[::-1]).tolist(), value=fill)

    def _convolution(self, layer):
        inputs, outputs, size, stride, padding, dilation, groups = layer.fixed_settings()
        is_sequence, by_hand = isinstance(layer, xpnn.Conv1D), padding in ("same", "causal")
        kind = self.torch.nn.Conv1d if is_sequence else self.torch.nn.Conv2d
        module = kind(inputs, outputs, size, stride, 0 if by_hand else padding, dilation, groups)
        self._linked(layer, module, weights="weight", bias="bias")

        def convolve(x):
            return module(self._padded(x, padding, size, stride, dilation) if by_hand else x)

        return (lambda x: convolve(x.mT).mT) if is_sequence else convolve

    def _pool(self, layer):
        takes_max, stride = isinstance(layer, xpnn.MaxPool2D), layer.stride or layer.size
        kind = self.torch.nn.MaxPool2d if takes_max else self.torch.nn.AvgPool2d
        if layer.padding != "same":
            return kind(layer.size, layer.stride, layer.padding)
        pool, fill = kind(layer.size, stride), -np.inf if takes_max else 0.0
        return lambda x: pool(self._padded(x, "same", layer.size, stride, fill=fill))

    def _attention(self, layer):
        module = self._linked(
            layer,
            self.torch.nn.MultiheadAttention(layer.width, layer.heads, batch_first=True),
            qkv_weights="in_proj_weight.T",
            qkv_bias="in_proj_bias",
            out_weights="out_proj.weight.T",
            out_bias="out_proj.bias",
        )

        def attend(x):
            future = self.torch.tensor(~np.tri(x.shape[1], dtype=bool))
            return module(x, x, x, attn_mask=future if layer.causal else None)[0]

        return attend

    def recurrent_module(self, layer):
        kind, both = getattr(self.torch.nn, type(layer).__name__), layer.bidirectional
        module = kind(layer.in_size, layer.hidden_size, batch_first=True, bidirectional=both)
        for tensor in module.parameters():
            tensor.data.zero_()
        theirs = {"input_weights": "weight_ih_l0{}.T", "hidden_weights": "weight_hh_l0{}.T"}
        theirs |= {"bias": "bias_ih_l0{}", "hidden_bias": "bias_hh_l0{}"}
        names = {
            name: theirs[name.removeprefix("reverse_")].format("_reverse" * ("reverse" in name))
            for name in layer.named_parameters()
        }
        return self._linked(layer, module, **names)

    def _recurrent(self, layer):
        module = self.recurrent_module(layer)

        def run(x):
            every, last = module(x)
            last = last[0] if isinstance(layer, xpnn.LSTM) else last
            return self.torch.cat(list(last), 1) if layer.last_only else every

        return run

    def assert_same_gradients(self, gradient_of, input_error, dtype):
        """And the same running statistics. Some gradients are zero, so all share one scale."""
        pairs = [] if self.x.grad is None else [("the input", input_error, self.x.grad.numpy())]
        for layer, name, tensor, turn in self.links:
            if tensor.requires_grad:
                pairs.append(
                    (f"{layer} {name}", gradient_of(layer, name), turn(tensor.grad.numpy()))
                )
            else:
                assert_close(getattr(layer, name), tensor.numpy(), dtype, ROUNDINGS)
        limit = ROUNDINGS * np.finfo(dtype).eps * max(np.abs(pair[2]).max() for pair in pairs)
        for name, actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, 0, limit, False, name)
            assert actual.shape == expected.shape


def _as_rows(norm, x):
    return norm(x.flatten(2)).reshape(x.shape) if x.ndim == 4 else norm(x)


def scrambled(layers):
    """A copy in which no bias is zero and no gain is one, as those would hide faults."""
    layers, random = copy.deepcopy(layers), np.random.default_rng(5)
    for layer in layers:
        for name, parameter in layer.named_parameters().items():
            values = random.normal(
                0, 1.5 / np.sqrt(1 + np.prod(parameter.shape) ** 0.5), parameter.shape
            )
            is_scale = name.endswith("running_var") or (
                values.ndim == 1 and name.endswith("weights")
            )
            parameter.assign(np.exp(values / 2) if is_scale else values, name)
    return layers


def check_alone(torch, layer, x):
    (layer,) = scrambled([layer])
    for training in (True, False):
        twin, layer.training = Twin(torch, [layer]), training
        expected = twin(x, training)
        assert_close(layer.forward(x.astype(float)), expected.detach().numpy(), float, ROUNDINGS)
        pull = normal(*expected.shape, seed=7)
        expected.backward(torch.tensor(pull))
        input_error = layer.backward(pull)
        twin.assert_same_gradients(lambda part, name: part.gradients[name], input_error, float)


def check_compiled(torch, layers, x, dtype, parts):
    """Gradients are read from how far a step of SGD moves the weights.

    The second step finds the first one's leavings in the arena.
    """
    layers, spy, rate = scrambled(layers), Spy(), 1024.0
    front = [] if layers[0].takes_tokens else [spy]
    net = xpnn.Network([*front, *layers], "mse", device="cpu", dtype=dtype)
    trained = [
        (part, name, getattr(part, name).copy())
        for part in walk(layers)
        if not part.sublayers
        for name, parameter in part.named_parameters().items()
        if parameter.trainable
    ]
    start = {(id(part), name): values for part, name, values in trained}
    for step, batch in enumerate((x, x[::-1].copy())):
        twin = Twin(torch, layers)
        output = twin(batch, training=True)
        y = normal(*output.shape, seed=7 + step)
        loss = torch.nn.functional.mse_loss(output, torch.tensor(y))
        loss.backward()
        with in_parts(parts):
            history = net.fit(
                batch, y, 1, len(x), optimizer=xpnn.SGD(rate), shuffle=False, verbose=False
            )
        assert_close(history.loss[0], loss.item(), dtype, ROUNDINGS)
        twin.assert_same_gradients(
            lambda part, name: (start[id(part), name] - getattr(part, name)) / rate,
            spy.errors[-1].reshape(x.shape) if front else None,
            dtype,
        )
        for part, name, values in trained:
            getattr(part, name)[...] = values
    with in_parts(parts):
        assert_close(net.predict(x), twin(x, training=False).detach().numpy(), dtype, ROUNDINGS)
