"""The order of the packages in docs/architecture.md."""

import ast
import re

from tests.support import ROOT

# They know every class that a pickle of 0.1.0 can hold.
LAST = ["io.migration.estimators", "io.migration.pickles", "__init__", "__main__"]

# `pickle` finds this module by name, and it then calls on the code that reads the contents.
EXCEPTIONS = {("stored", "io.pickling"), ("stored", "io.migration.pickles")}


def documented_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page.split("## The layout")[1].split("\n## ")[0], re.M)
    return [name.rstrip("/") for cell in cells[1:] for name in re.findall("`(.*?)`", cell)] + LAST


def place(module, order):
    """That of the longest name in the order which the module lies under."""
    homes = [name for name in order if f"{module}.".startswith(f"{name}.")]
    assert homes, f"docs/architecture.md has no place for {module}"
    return order.index(max(homes, key=len))


def imports(path, modules):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name[5:] for alias in node.names if alias.name[5:] in modules)
        elif isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("xpnn."):
            package = node.module[5:]
            for name in (f"{package}.{alias.name}".lstrip(".") for alias in node.names):
                if name in modules or package:  # or else it is a public name, from `xpnn` itself
                    yield name if name in modules else package


def test_each_part_imports_only_those_before_it():
    order, root = documented_order(), ROOT / "xpnn"
    paths = {".".join(p.relative_to(root).with_suffix("").parts): p for p in root.rglob("*.py")}
    upward = {
        (module, imported)
        for module, path in paths.items()
        for imported in imports(path, paths)
        if place(imported, order) > place(module, order)
    }
    assert upward == EXCEPTIONS
