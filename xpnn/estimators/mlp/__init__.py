"""`MLPClassifier` and `MLPRegressor`."""
