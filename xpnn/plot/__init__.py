"""Pictures, on matplotlib. Each function draws on `ax`, or on new axes, and returns them."""

from xpnn.plot.bars import benchmark, feature_importances
from xpnn.plot.curves import learning_curves
from xpnn.plot.images import image_predictions, u_matrix
from xpnn.plot.models import decision_boundary, fit

__all__ = [
    "benchmark",
    "decision_boundary",
    "feature_importances",
    "fit",
    "image_predictions",
    "learning_curves",
    "u_matrix",
]
