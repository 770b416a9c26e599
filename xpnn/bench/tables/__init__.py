"""`python -m xpnn.bench --tables`: the Tabular estimators against boosted trees, on real tables."""
