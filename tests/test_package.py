import ast
import inspect

import xpnn
from tests.support import ROOT, run_python

HEAVY = {"sklearn", "scipy", "torch", "torchvision", "numba", "jax", "cupy", "pandas", "llvmlite"}
HEAVY |= {"numpy.random"}


def test_importing_loads_nothing_heavy_and_compiles_nothing(tmp_path):
    done = run_python("import sys, xpnn; print(*sys.modules)", NUMBA_CACHE_DIR=tmp_path)
    assert not HEAVY & set(done.stdout.split())
    assert not done.stderr
    assert not list(tmp_path.iterdir())


def test_every_public_name_is_there_in_a_new_process():
    done = run_python("""
        import xpnn
        assert set(xpnn.__all__) <= set(dir(xpnn))
        print(xpnn.datasets.__name__, xpnn.plot.__name__)
        from xpnn import *
    """)
    assert (done.returncode, done.stdout.split()) == (0, ["xpnn.datasets", "xpnn.plot"])


def test_the_kernels_do_not_import_the_library():
    """Read, not run, since the CUDA modules need an optional package."""
    imported = set()
    for path in (ROOT / "kernels").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add((node.module or "").partition(".")[0])
    assert "numba" in imported
    assert "xpnn" not in imported


def test_every_public_name_and_method_has_a_docstring():
    missing = []
    for name in xpnn.__all__:
        value = getattr(xpnn, name)
        if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass makes one up
            missing.append(name)
        for key, member in inspect.getmembers(value) if inspect.isclass(value) else ():
            function = getattr(member, "fget", member)
            is_ours = inspect.isfunction(function) and function.__module__.startswith("xpnn")
            if is_ours and not key.startswith("_") and not inspect.getdoc(member):
                missing.append(f"{name}.{key}")
    assert not missing
