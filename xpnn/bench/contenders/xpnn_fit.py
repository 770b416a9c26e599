"""xpnn through its public `fit`, input checks included."""

import xpnn
from xpnn.backend.arrays import to_device, to_host
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import SEED, Parameters, Problem


class XpnnTrainer(Trainer):
    def __init__(self, problem: Problem, device: str, compiled: bool = True) -> None:
        super().__init__(problem)
        workload = problem.workload
        layers: list[xpnn.BaseLayer] = []
        self.dense_layers = []
        for index, (weights, bias) in enumerate(problem.initial_parameters):
            dense = xpnn.FCLayer(*weights.shape)
            dense.weights, dense.bias = weights.copy(), bias.copy()
            self.dense_layers.append(dense)
            layers.append(dense)
            if workload.is_activated(index):
                layers.append(xpnn.ActivationLayer(workload.activation))
        self.network = xpnn.Network(
            layers,
            loss=workload.loss,
            device=device,
            dtype=workload.dtype,
            precision="full" if device == "cpu" else workload.precision,
            seed=SEED,
            compiled=compiled,
        )
        # Like the peers, it starts with the data on its device.
        self.x, self.y = to_device(problem.x, device), to_device(problem.y, device)
        rate = workload.learning_rate
        self.optimizer = xpnn.Adam(rate) if workload.optimizer == "adam" else xpnn.SGD(rate)

    def train(self, epochs: int) -> None:
        self.network.fit(
            self.x,
            self.y,
            epochs=epochs,
            batch_size=self.problem.workload.batch_size,
            optimizer=self.optimizer,
            shuffle=self.problem.workload.shuffle,
            verbose=False,
        )

    def parameters(self) -> Parameters:
        return [(to_host(dense.weights), to_host(dense.bias)) for dense in self.dense_layers]


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return {"fit": XpnnTrainer(problem, device)}
