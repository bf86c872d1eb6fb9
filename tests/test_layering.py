import ast
import subprocess
import sys
from pathlib import Path

import mlic_fast

ORDER = ["graph", "reference", "kernels", "ops", "nn", "models", "metrics", "data"]
ORDER += ["runs", "inference", "training", "analysis", "report", "web", "cli"]
PACKAGE = Path(mlic_fast.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "mlic_fast":
                    yield rest.partition(".")[0]


def test_imports_run_one_way():
    backward = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        later = ORDER if part.startswith("_") else ORDER[ORDER.index(part) + 1 :]
        backward += [(str(path), name) for name in imported_parts(path) if name in later]
    assert backward == []


def test_predicting_imports_nothing_of_the_trainer(trained_run, squares):
    script = """
import sys
from mlic_fast.cli import app
app(sys.argv[1:], standalone_mode=False)
sys.modules["mlic_fast"].load(sys.argv[2]).predict(sys.argv[3])
assert "mlic_fast.inference.run" in sys.modules
loaded = [name for name in sys.modules if name.startswith(("mlic_fast.training", "accelerate"))]
assert not loaded, loaded
"""
    command = ["predict", trained_run, squares.with_name("000.png")]
    subprocess.run([sys.executable, "-c", script, *command], check=True)
