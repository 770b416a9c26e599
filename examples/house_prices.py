"""California's house prices: a line through income, then ReLU against Swish on every feature."""

from common import Example, dense
from sklearn.preprocessing import QuantileTransformer

import xpnn

example = Example(__doc__)
x_train, y_train, x_test, y_test = xpnn.datasets.load_california_housing()
left, right = example.axes(2)

line = xpnn.LinearRegression().fit(x_train[:, :1], y_train)
print(f"line slope: {line.coef_[0]:.10f}")
print(f"line intercept: {line.intercept_:.10f}")
print(f"line test R2: {line.score(x_test[:, :1], y_test):.3f}")
xpnn.plot.fit(line, x_test[:, :1], y_test, ax=left)
left.set(title="One feature, one line", xlabel="median income", ylabel="value, in $100,000")

# A few districts have hundreds of people to a house; going by rank tames them.
scaler = QuantileTransformer(output_distribution="normal", random_state=0).fit(x_train)
x_train, x_test = scaler.transform(x_train), scaler.transform(x_test)
histories = {}
for activation in ("relu", "swish"):
    net = xpnn.Network(dense([8, 64, 64, 1], activation), loss="mse", seed=0)
    epochs = 15 if example.small else 100
    histories[activation] = net.fit(x_train, y_train, epochs, validation=0.1, verbose=False)
    print(f"{activation} test R2: {net.evaluate(x_test, y_test, metric='r2'):.3f}")
xpnn.plot.learning_curves(histories, ax=right).set_title("Eight features, two hidden layers")
example.save()
