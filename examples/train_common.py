"""What the training scripts share: their flags, and a run that can be stopped and resumed."""

import argparse
import os
from pathlib import Path

import xpnn


def parse_options(description, epochs, batch_size):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto (auto)")
    parser.add_argument("--precision", default="full", choices=["full", "tf32", "bfloat16"])
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("XPNN_DATA"), help="a folder ($XPNN_DATA)"
    )
    parser.add_argument("--epochs", type=int, default=epochs, help="in all (%(default)s)")
    parser.add_argument("--batch-size", type=int, default=batch_size, help="(%(default)s)")
    parser.add_argument("--rows", type=int, help="use only so many samples of each set")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to after each epoch")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    options = parser.parse_args()

    is_saved = options.checkpoint is not None and options.checkpoint.exists()
    if options.resume and not is_saved:
        parser.error("--resume needs --checkpoint, and that file must exist")
    if is_saved and not options.resume:
        parser.error(f"{options.checkpoint} exists; pass --resume, or name another file")
    return options


def fashion_mnist(options):
    """From the data folder, or else downloaded once."""
    return xpnn.datasets.load_fashion_mnist(options.data and options.data / "fashion-mnist")


def train(options, layers, optimizer, x, y, x_test, y_test):
    if options.resume:
        net = xpnn.load(options.checkpoint, device=options.device)
    else:
        net = xpnn.Network(
            layers, "cross_entropy", device=options.device, precision=options.precision, seed=0
        )
    print(f"Training on {options.device}, from epoch {net.epochs_done + 1}")
    held_out = x_test[: options.rows], y_test[: options.rows]
    net.fit(
        x[: options.rows],
        y[: options.rows],
        until_epoch=options.epochs,
        batch_size=options.batch_size,
        optimizer=optimizer,
        validation=held_out,
        callbacks=[xpnn.Checkpoint(options.checkpoint)] if options.checkpoint else [],
    )
    print(f"test loss: {net.evaluate(*held_out):.6f}")
    print(f"test accuracy: {net.evaluate(*held_out, metric='accuracy'):.4f}")
