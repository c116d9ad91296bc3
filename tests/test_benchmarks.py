"""The benchmarks take too long to run here, and use private names that are free to move."""

import ast
import pkgutil
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_every_name_that_a_benchmark_imports_from_the_package_exists():
    nodes = [node for file in BENCHMARKS.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_geom")]
    assert imports
    for name in {f"{node.module}.{alias.name}" for node in imports for alias in node.names}:
        pkgutil.resolve_name(name)
