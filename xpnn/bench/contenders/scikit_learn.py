"""scikit-learn's `MLPClassifier` and `MLPRegressor`."""

from dataclasses import replace

import numpy as np
import sklearn
from sklearn.neural_network import MLPClassifier, MLPRegressor

from xpnn.bench.contenders.blas_threads import thread_variants
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import SEED, Parameters, Problem
from xpnn.bench.workloads import ADAM_EPSILON


class ScikitLearnTrainer(Trainer):
    """Calls `partial_fit` once an epoch, since a warm-started `fit` forgets Adam's moments."""

    def __init__(self, problem: Problem) -> None:
        workload = problem.workload
        super().__init__(replace(problem, workload=replace(workload, activate_output=False)))
        if workload.activate_output:
            self.notes.append(f"linear output, as it cannot end in {workload.activation}")

        outputs = workload.widths[-1]
        classifies = workload.loss == "cross_entropy"
        self.has_single_logit = classifies and outputs == 2
        if self.has_single_logit:
            self.notes.append("one logistic output for the two classes")

        # Its squared error is halved, and summed over the outputs where ours is averaged.
        gradient_scale = 1 if classifies else outputs / 2
        rate = workload.learning_rate
        if workload.optimizer == "sgd":
            rate /= gradient_scale
        if not classifies:
            setting = "learning rate" if workload.optimizer == "sgd" else "Adam's epsilon"
            self.notes.append(f"{setting} rescaled to make up for its halved squared error")

        self.model = (MLPClassifier if classifies else MLPRegressor)(
            hidden_layer_sizes=workload.widths[1:-1],
            activation="logistic" if workload.activation == "sigmoid" else workload.activation,
            solver=workload.optimizer,
            alpha=0,
            batch_size=workload.batch_size,
            learning_rate_init=rate,
            momentum=0,
            nesterovs_momentum=False,
            epsilon=ADAM_EPSILON * gradient_scale,
            shuffle=workload.shuffle,
            # Given a plain seed, every `partial_fit` would shuffle the same way.
            random_state=np.random.RandomState(SEED),
            n_iter_no_change=np.iinfo(np.int32).max,
        )
        self.y = problem.y.ravel() if outputs == 1 else problem.y
        self._set_initial_parameters(classes=np.arange(outputs) if classifies else None)

    def train(self, epochs: int) -> None:
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            for _ in range(epochs):
                self.model.partial_fit(self.problem.x, self.y)

    def parameters(self) -> Parameters:
        parameters: Parameters = list(zip(self.model.coefs_, self.model.intercepts_, strict=True))
        if self.has_single_logit:
            weights, bias = parameters[-1]
            parameters[-1] = np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        return parameters

    def _set_initial_parameters(self, classes: np.ndarray | None) -> None:
        """There is no public way: take one step to build the model, then undo it."""
        batch = slice(self.problem.workload.batch_size)
        keywords = {} if classes is None else {"classes": classes}
        self.model.partial_fit(self.problem.x[batch], self.y[batch], **keywords)
        del self.model._optimizer
        parameters = list(self.problem.initial_parameters)
        if self.has_single_logit:
            weights, bias = parameters[-1]
            parameters[-1] = np.diff(weights), np.diff(bias)
        self.model.coefs_ = [weights.copy() for weights, _ in parameters]
        self.model.intercepts_ = [bias.copy() for _, bias in parameters]


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return thread_variants(ScikitLearnTrainer, problem)
