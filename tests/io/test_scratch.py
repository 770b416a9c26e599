"""Which attributes a model file leaves out. The bytecode that shows it differs by Python."""

import textwrap

import pytest

from xpnn.io.scratch import without_scratch

# The body of `forward(self, x)`, and whether the value that `self.a` has before it goes unused.
BODIES = {
    "self.a = x": True,
    "y = x; self.a = y": True,
    "self.b, self.a = x, x": True,
    "self.a = x[1:2]; return self.a * 2": True,
    "y = [v for v in x]; self.a = y; return self.a": True,
    "self.a = x; return lambda: self.a": True,
    "with x:\n  self.a = x\nreturn self.a": True,
    "if x:\n  x = 1\nself.a = x; return self.a + self.a": True,
    "self.a = x\ntry:\n  x = f(x)\nexcept E:\n  x = self.a": True,
    "try:\n  x = f(x)\nexcept E:\n  x = 0\nself.a = x; return f(x, x)": True,
    "self.a += x": False,
    "x.a = self": False,
    "self.b.a = x": False,
    "y = getattr(self, 'a'); self.a = x": False,
    "y = [self.a for _ in x]; self.a = y": False,
    "if x:\n  self.a = x": False,
    "if x:\n  return x\nself.a = x": False,
    "for y in x:\n  self.a = y": False,
    "while f(x):\n  self.a = x": False,
    "try:\n  x = f(x)\nexcept E:\n  x = self.a\nself.a = x; return f(x, x)": False,
    "try:\n  self.a = f(x)\nexcept E:\n  pass\nreturn self.a": False,
}


@pytest.mark.parametrize(("body", "is_unused"), BODIES.items())
def test_only_a_value_that_is_never_used_is_left_out(body, is_unused):
    namespace = {}
    exec(f"class Layer:\n def forward(self, x):\n{textwrap.indent(body, '  ')}", namespace)
    assert without_scratch(namespace["Layer"](), {"a": 1}) == {"a": None if is_unused else 1}
