"""A model's compiled calls: outputs, loss, gradients and a step."""
