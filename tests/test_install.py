"""Each way to install, into a new environment outside the checkout.

The environments borrow this one's dependencies, which are several gigabytes.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--sdist", "--outdir", ".", "clone", cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.install
@pytest.mark.parametrize("nvcc", [False, True], ids=["no nvcc", "nvcc"])
@pytest.mark.parametrize("source", ["archive", "wheel", "git"])
def test_an_install_runs_the_demo(source, nvcc, archive, tmp_path):
    if nvcc and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    variables = {} if nvcc else {"CUDACXX": str(tmp_path / "absent")}
    venv.create(tmp_path, with_pip=True)
    pip, command = tmp_path / "bin/pip", tmp_path / "bin/mlic-fast"
    plain = ["--no-deps", "--no-cache-dir"]

    package = f"git+{ROOT.as_uri()}" if source == "git" else archive
    if source == "wheel":
        run(pip, "wheel", *plain, archive, cwd=tmp_path, **variables)
        package = next(tmp_path.glob("*.whl"))
    run(pip, "install", *plain, package, cwd=tmp_path, **variables)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = "import mlic_fast; print(mlic_fast.__path__[0])"
    home = Path(run(tmp_path / "bin/python", "-c", where, cwd=tmp_path).strip())
    assert home.parent == packages and (home / "py.typed").exists()
    shipped = {path.relative_to(home) for path in home.rglob("*")}
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT / "mlic_fast").split()
    assert set(map(Path, tracked)) <= shipped
    assert list(packages.glob("mlic_fast-*.dist-info/licenses/LICENSE"))

    backends = json.loads(run(command, "info", "--json", cwd=tmp_path))["backends"]
    assert backends["cpu"]["usable"] and backends["cuda"]["built"] == nvcc
    assert "mAP" in run(command, "demo", cwd=tmp_path)


def test_a_missing_compiler_is_named_with_what_to_install(tmp_path):
    configure = [sys.executable, "-m", "cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path]
    variables = os.environ | {"CXX": str(tmp_path / "absent")}
    done = subprocess.run(configure, env=variables, capture_output=True, text=True)
    assert done.returncode != 0 and "apt install g++" in " ".join(done.stderr.split())
