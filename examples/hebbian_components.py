"""Hebb's rule grows without bound; Oja's and Sanger's find the digits' principal components."""

import numpy as np
from common import Example
from sklearn.decomposition import PCA

import xpnn

example = Example(__doc__)
load = xpnn.datasets.load_digits if example.small else xpnn.datasets.load_mnist
x = load().x_train
left, right = example.axes(2)

for rule in ("hebb", "oja"):
    unit = xpnn.HebbianLearner(rule=rule, learning_rate=0.004, random_state=0)
    batches = np.split(x[:1400], 28)
    lengths = [np.linalg.norm(unit.partial_fit(batch).components_) for batch in batches]
    print(f"length of the weights under {rule}: {lengths[-1]:.4g}")
    left.semilogy(50 * np.arange(1, 29), lengths, label=rule)
left.set(xlabel="samples seen", ylabel="length of the weights")
left.legend()

learnt = xpnn.HebbianLearner(8, rule="sanger", random_state=0).fit(x).components_
exact = PCA(8, svd_solver="covariance_eigh").fit(x).components_
cosines = np.sum(learnt * exact, axis=1) / np.linalg.norm(learnt, axis=1)
print(f"least cosine between Sanger's and PCA's components: {abs(cosines).min():.4f}")

pictures = np.stack([learnt * np.sign(cosines)[:, None], exact], axis=1).reshape(16, -1)
captions = [f"{method} {number}" for number in range(1, 9) for method in ("Sanger", "PCA")]
xpnn.plot.image_predictions(pictures, captions, columns=4, ax=right)
example.save()
