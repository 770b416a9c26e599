from tests.support import run_python

HEAVY = {"sklearn", "scipy", "torch", "torchvision", "numba", "jax", "cupy", "pandas"}


def test_importing_loads_nothing_heavy_and_compiles_nothing(tmp_path):
    done = run_python("import sys, xpnn; print(*sys.modules)", NUMBA_CACHE_DIR=tmp_path)
    assert not HEAVY & set(done.stdout.split())
    assert not done.stderr
    assert not list(tmp_path.iterdir())


def test_the_kernels_do_not_import_the_library():
    code = """
        import importlib, pkgutil, sys, xpnn_kernels

        for module in pkgutil.walk_packages(xpnn_kernels.__path__, "xpnn_kernels."):
            importlib.import_module(module.name)
        print(*sys.modules)
    """
    modules = run_python(code).stdout.split()
    assert "xpnn_kernels.cpu.matmul" in modules
    assert "xpnn" not in modules
