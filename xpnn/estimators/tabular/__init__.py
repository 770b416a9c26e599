"""Ensembles of small networks for tables, which need no tuning."""
