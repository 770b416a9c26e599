"""The kernel cache, as a user's processes meet it."""

import json
import shutil

import pytest

from tests.support import run_python

SCRIPT = """
    import json, sys
    import numpy as np
    from xpnn import SGD, ActivationLayer, FCLayer, Network

    for inputs, hidden, outputs, rows, batch_size in {shapes}:
        layers = [FCLayer(inputs, hidden), ActivationLayer("tanh"), FCLayer(hidden, outputs)]
        net = Network(layers, "mse", seed=0)
        x, y = np.eye(rows, inputs), np.eye(rows, outputs)
        history = net.fit(x, y, 2, batch_size, optimizer=SGD(1e-3), verbose=False)
    print(json.dumps([history.loss, "numba" in sys.modules]))
"""


def train(folder, shapes=((2, 30, 1, 4, 1),), **settings):
    """The losses, whether Numba was imported, and the lines that the library printed."""
    done = run_python(SCRIPT.format(shapes=shapes), NUMBA_CACHE_DIR=folder, **settings)
    *printed, report = done.stdout.splitlines()
    return *json.loads(report), printed + done.stderr.splitlines()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    return folder, *train(folder)


@pytest.fixture
def warm(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "kernels")


def test_the_first_process_says_in_one_line_that_it_compiles(first_run):
    folder, _, used_numba, lines = first_run
    assert used_numba
    assert len(lines) == 1
    assert "compiling" in lines[0]
    assert str(folder) in lines[0]


def test_the_second_process_is_silent_and_needs_no_numba(first_run, warm):
    assert train(warm) == (first_run[1], False, [])


def test_no_shape_compiles_anything_new(warm):
    before = files(warm)
    shapes = [(1, 1, 1, 3, 2), (7, 129, 3, 50, 16), (1100, 300, 10, 130, 128), (784, 100, 10, 2, 1)]
    assert train(warm, shapes)[1:] == (False, [])
    assert files(warm) == before


def test_damaged_files_are_compiled_again(first_run, warm):
    before = files(warm)
    empty, cut, flipped, swapped, other, *_ = sorted(before, key=lambda path: len(before[path]))
    empty.write_bytes(b"")
    cut.write_bytes(before[cut][:-100])
    flipped.write_bytes(before[flipped][:200] + b"\xcc" * 8 + before[flipped][208:])
    swapped.write_bytes(before[other])
    losses, used_numba, lines = train(warm)
    assert (losses, used_numba, len(lines)) == (first_run[1], True, 1)
    assert train(warm) == (first_run[1], False, [])


def test_numbas_debugging_settings_change_no_kernel(first_run, warm):
    def compiled_again(**settings):
        for path in [*warm.rglob("formula*"), *warm.rglob("gather*")]:
            path.unlink()
        assert train(warm, **settings)[:2] == (first_run[1], True)
        return files(warm)

    names = "DISABLE_JIT", "BOUNDSCHECK", "DEBUGINFO", "DEBUG_JIT", "FULL_TRACEBACKS"
    debugging = {f"NUMBA_{name}": 1 for name in names} | {"NUMBA_LOOP_VECTORIZE": 0}
    assert compiled_again(**debugging) == compiled_again()


def test_numbas_settings_still_hold_for_the_users_code(tmp_path):
    """A learning rule indexes arrays, so a check of bounds would have it raise."""
    code = """
        import os
        import numba, numpy as np, pytest, xpnn

        os.environ["NUMBA_BOUNDSCHECK"] = "1"  # which Numba reads when it next compiles
        x, y = [[0], [1], [3], [4]], [0, 0, 1, 1]
        assert xpnn.Perceptron(random_state=0).fit(x, y).score(x, y) == 1
        assert numba.config.OPT == 0
        assert numba.njit(own := lambda: None) is own
        numba.config.DISABLE_JIT = 0
        with pytest.raises(IndexError):
            numba.njit(lambda array: array[2])(np.zeros(2))
    """
    run_python(code, NUMBA_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1, NUMBA_OPT=0)


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    code = """
        import numpy as np
        from xpnn_kernels.cpu.library import kernel

        assert kernel("gather", "gather", np.dtype("uint8"), np.dtype("float32"))
    """
    assert "compiling" in run_python(code, NUMBA_CACHE_DIR=tmp_path / "file").stderr
