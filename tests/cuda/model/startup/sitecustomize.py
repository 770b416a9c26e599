"""With this folder on PYTHONPATH, every Python process starts with a simulated card."""

import os

if mode := os.environ.get("XPNN_SIMULATED_CARD"):
    from tests.cuda.model import simulated_card

    card = simulated_card(compiles=mode == "compiles")
    card.__enter__()
