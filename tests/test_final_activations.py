"""A final softmax or sigmoid is applied once, however it is written."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import fit, mlp, normal, targets_for
from xpnn import ActivationLayer, BaseLayer, FCLayer, Flatten, Network

LOSS_OF = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy"}


class Own(BaseLayer):
    def __init__(self, name):
        self.function = getattr(xpnn, name)

    def forward(self, x):
        return self.function(x)


ENDINGS = {
    "a user's layer": lambda name: [Own(name)],
    "a user's function": lambda name: [ActivationLayer(lambda x: getattr(xpnn, name)(x), abs)],
    "then Flatten": lambda name: [ActivationLayer(name), Flatten()],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", LOSS_OF)
def test_it_trains_as_the_logits_would(name, ending):
    x, y = normal(50, 4), targets_for(LOSS_OF[name], 50, 3)
    plain, ended = (
        Network([FCLayer(4, 3), *extra], LOSS_OF[name], seed=0)
        for extra in ([], ENDINGS[ending](name))
    )
    assert fit(ended, x, y).loss == fit(plain, x, y).loss
    assert_allclose(ended.predict(x), getattr(xpnn, name)(plain.predict(x)), rtol=1e-5)


@pytest.mark.parametrize(("name", "other"), [("softmax", "sigmoid"), ("sigmoid", "softmax")])
def test_the_other_one_is_refused(name, other):
    net = Network([FCLayer(4, 3), ActivationLayer(other)], LOSS_OF[name])
    with pytest.raises(ValueError, match=f"ends in a {other}.*final {name}"):
        fit(net, normal(50, 4), targets_for(LOSS_OF[name], 50, 3))


def test_assigning_an_activation_changes_the_network():
    net, x = mlp(activation="tanh"), normal(5, 4)
    layer = net.layers[1]
    assert (layer.activation, layer.activation_deriv) == (xpnn.tanh, xpnn.tanh_deriv)
    for _ in range(5):
        net.predict(x)
    layer.activation, layer.activation_deriv = xpnn.relu, xpnn.relu_deriv
    assert_array_equal(net.predict(x), mlp(activation="relu").predict(x))
