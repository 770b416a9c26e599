from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from xpnn.bench.contenders.plain_numpy import NumpyTrainer
from xpnn.bench.problem import Problem, make_problem, training_loss
from xpnn.bench.workloads import WORKLOADS, Workload

SMALL = Workload("small", (6, 16, 3), batch_size=10, steps_per_epoch=20)


def test_flops_leave_out_the_gradient_of_the_input():
    forward = weight_gradients = 2 * 200 * (784 * 100 + 100 * 10)
    assert WORKLOADS["default"].flops_per_step == forward + weight_gradients + 2 * 200 * 100 * 10


def test_flops_of_convolutions_and_recurrence():
    first, rest = 24 * 24 * 6 * 25, 8 * 8 * 16 * 150 + 256 * 120 + 120 * 10
    assert WORKLOADS["lenet"].flops_per_step == 2 * 64 * (2 * first + 3 * rest)
    assert WORKLOADS["lstm"].flops_per_step == 2 * 32 * 64 * 3 * (192 * 512 + 128 * 65)


def test_shakespeares_targets_are_the_next_characters(data_folder):
    problem = make_problem(WORKLOADS["transformer"], data_folder)
    text = (data_folder / "tinyshakespeare.txt").read_text()
    alphabet = np.array(sorted(set(text)))
    assert "".join(alphabet[problem.x[1]]) == text[64:128]
    assert "".join(alphabet[problem.y[1]]) == text[65:129]


def test_a_text_of_too_many_characters_is_refused(tmp_path):
    (tmp_path / "tinyshakespeare.txt").write_bytes(bytes(range(256)))
    with pytest.raises(ValueError, match="at most 65 different"):
        make_problem(WORKLOADS["lstm"], tmp_path)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [("mse", [[1.0, 3.0]], (4 + 0) / 2), ("cross_entropy", [0], np.log(1 + np.exp(4)))],
)
def test_loss_worked_by_hand(loss, y, expected):
    # ReLU turns the hidden (2, -2) into (2, 0), and the output is (-1, 3).
    parameters = [
        (np.array([[1.0, -1.0]]), np.zeros(2)),
        (np.array([[-1.0, 1.0], [5.0, 5.0]]), np.ones(2)),
    ]
    workload = Workload("by hand", (1, 2, 2), batch_size=1, loss=loss)
    problem = Problem(workload, "one row", np.array([[2.0]]), np.array(y), parameters)
    assert training_loss(problem, parameters) == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_synthetic_data_is_seeded_and_learnable(loss):
    workload = replace(SMALL, loss=loss)
    problem = make_problem(workload)
    assert_array_equal(problem.x, make_problem(workload).x)
    trainer = NumpyTrainer(problem)
    trainer.train(100)
    guessing = problem.y.var() if loss == "mse" else np.log(3)
    assert training_loss(problem, trainer.parameters()) < guessing / 4


def test_each_epoch_takes_every_row_in_a_new_order():
    epochs = make_problem(SMALL).epoch_batches()
    first, second = next(epochs), next(epochs)
    assert first.shape == (20, 10)
    assert sorted(first.flat) == sorted(second.flat) == list(range(200))
    assert (first != second).any()


def test_a_folder_without_the_data_gives_synthetic_data(tmp_path):
    assert make_problem(WORKLOADS["tabular"], tmp_path).data_name == "synthetic data"


def test_tabular_is_standardised_housing(data_folder):
    problem = make_problem(WORKLOADS["tabular"], data_folder)
    assert problem.data_name == "California housing"
    assert (problem.x.shape, problem.y.shape) == ((16_512, 8), (16_512, 1))
    assert_allclose(problem.x.mean(axis=0), 0, atol=1e-3)
    assert_allclose(problem.x.std(axis=0), 1, atol=1e-3)


def test_smooth_has_standardised_pixels(data_folder):
    x = make_problem(WORKLOADS["smooth"], data_folder).x
    assert x.all()
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=1e-3)


def test_online_is_fashion_mnist_with_one_hot_targets(data_folder):
    problem = make_problem(WORKLOADS["online"], data_folder)
    assert problem.data_name == "Fashion-MNIST"
    assert problem.x.dtype == problem.y.dtype == np.float32
    assert_array_equal(problem.y[:3], np.eye(10)[[9, 0, 0]])
