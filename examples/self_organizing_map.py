"""A self-organising map lays handwritten digits out on a grid, without seeing their labels."""

import numpy as np
from common import Example

import xpnn

example = Example(__doc__)
x_train, y_train, x_test, y_test = xpnn.datasets.load_digits()
side = 12 if example.small else 18

som = xpnn.SelfOrganizingMap(side, side, random_state=0).fit(x_train)
print(f"quantization error: {som.quantization_error(x_test):.3f}")
print(f"topographic error: {som.topographic_error(x_test):.3f}")

votes = np.zeros((side * side, 10))
np.add.at(votes, (som.predict(x_train), y_train), 1)
accuracy = np.mean(votes.argmax(axis=1)[som.predict(x_test)] == y_test)
print(f"test accuracy of each unit's commonest digit: {accuracy:.3f}")

left, right = example.axes(2)
xpnn.plot.u_matrix(som, x_train, y_train, ax=left).set_title("U-matrix")
tiles = np.pad(som.weights_.reshape(side, side, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
right.imshow(np.block([list(row) for row in tiles]), "gray_r")
right.set(title="Each unit's weights", xticks=[], yticks=[])
example.save()
