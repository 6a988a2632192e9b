"""What holds of the package as a whole."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import skysift
from skysift.accessor import Accessor

FUNCTIONS = {
    name: getattr(skysift, name) for name in skysift.__all__ if inspect.isfunction(getattr(skysift, name))
}
FUNCTIONS["plot"] = Accessor.plot


def test_no_class_name_is_used_twice():
    trees = (
        ast.parse(file.read_text(encoding="utf-8")) for file in Path(skysift.__file__).parent.rglob("*.py")
    )
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_describes_each_parameter_and_gives_its_type(name):
    described = (
        inspect.getdoc(FUNCTIONS[name]).partition("Parameters\n----------\n")[2].partition("\nReturns\n")[0]
    )
    headings = [word for line in re.findall(r"(?m)^(\w.*)\n    \S", described) for word in line.split(", ")]
    for parameter in inspect.signature(FUNCTIONS[name]).parameters.values():
        assert headings.count(parameter.name) == 1, parameter.name
        assert not re.fullmatch(r"typing\.(Any|Annotated\[typing\.Any,.*)", str(parameter.annotation), re.S)


def test_importing_and_running_leave_the_process_as_it_was(tmp_path):
    code = """
import sys, dask, xarray
from numcodecs import blosc
finders, blosc.use_threads = list(sys.meta_path), True
import skysift
assert sys.meta_path == finders and hasattr(xarray.Dataset, "skysift")
with dask.config.set(scheduler="synchronous"):
    skysift.simulate((20, 40), output="cube.zarr").compute()
assert "zarr" in sys.modules or blosc.use_threads  # zarr switches them off itself
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
