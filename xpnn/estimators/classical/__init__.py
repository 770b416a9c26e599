"""The learners that came before backpropagation, as scikit-learn estimators."""
