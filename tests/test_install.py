"""Each way to install runs the tutorial's main job, in a new environment outside the checkout.

All but that of the lower bounds borrow this environment's dependencies, of several gigabytes.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
NO_NVCC = {"CUDACXX": str(ROOT / "absent")}
NO_COMPILER = {"CXX": str(ROOT / "absent")}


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


@pytest.fixture(scope="module")
def wheel(archive, tmp_path_factory):
    """Built and repaired with cibuildwheel's settings, but for this system's C library."""
    folder, settings = tmp_path_factory.mktemp("wheel"), PROJECT["tool"]["cibuildwheel"]
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", archive]
    run(*build, cwd=folder, **settings["environment"])
    names = {"wheel": next(folder.glob("*.whl")).name, "dest_dir": "repaired"}
    repair = settings["linux"]["repair-wheel-command"].format(**names).split()
    run(*repair, cwd=folder, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return next(folder.glob("repaired/*.whl"))


def installed(package, folder, **variables):
    """The back ends that `package` has in a new environment in `folder`."""
    venv.create(folder, with_pip=True)
    plain = ["--no-deps", "--no-cache-dir"]
    run(folder / "bin/pip", "install", *plain, package, cwd=folder, **variables)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = "import mlic_fast; print(mlic_fast.__path__[0])"
    home = Path(run(folder / "bin/python", "-c", where, cwd=folder).strip())
    assert home.parent == packages and (home / "py.typed").exists()
    shipped = {path.relative_to(home) for path in home.rglob("*")}
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT / "mlic_fast").split()
    assert set(map(Path, tracked)) <= shipped
    assert list(packages.glob("mlic_fast-*.dist-info/licenses/LICENSE"))
    return json.loads(run(folder / "bin/mlic-fast", "info", "--json", cwd=folder))["backends"]


def follow_the_tutorial(folder):
    command = folder / "bin/mlic-fast"
    run(folder / "bin/python", ROOT / "examples/scenes.py", "scenes", cwd=folder)
    run(command, "train", "scenes/labels.csv", "--out", "run", cwd=folder)
    description = json.loads((folder / "run/run.json").read_text("utf-8"))
    assert description["summary"]["metrics"]["mAP"] > 0.9 and (folder / "run/report.html").exists()
    rows = json.loads(run(command, "predict", "run", "scenes/new", "--json", cwd=folder))
    found = {label for row in rows for label in row["labels"]}
    assert len(rows) == 40 and found == set(description["model"]["labels"])
    return description


@pytest.mark.install
def test_the_wheel(wheel, tmp_path):
    assert "manylinux" in wheel.name
    libraries = [name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name]
    assert len(libraries) == 1 and libraries[0].startswith("mlic_fast/_cpu")
    assert installed(wheel, tmp_path)["cpu"]["usable"]
    assert "fused" in follow_the_tutorial(tmp_path)
    assert "mAP" in run(tmp_path / "bin/mlic-fast", "demo", "--scenes", "200", cwd=tmp_path)


@pytest.mark.install
def test_the_source_archive(archive, tmp_path):
    backends = installed(archive, tmp_path)
    assert backends["cpu"]["usable"] and (backends["cuda"]["built"] or not shutil.which("nvcc"))
    assert "fused" in follow_the_tutorial(tmp_path)


@pytest.mark.install
def test_a_git_url_without_nvcc(tmp_path):
    backends = installed(f"git+{ROOT.as_uri()}", tmp_path, **NO_NVCC)
    assert backends["cpu"]["usable"] and not backends["cuda"]["built"]
    assert "fused" in follow_the_tutorial(tmp_path)


@pytest.mark.install
def test_no_compiler(archive, tmp_path):
    backends = installed(archive, tmp_path, **NO_COMPILER)
    assert not backends["cpu"]["built"] and not backends["cuda"]["built"]
    assert "slower" in run(tmp_path / "bin/mlic-fast", "info", cwd=tmp_path)
    assert "fused" not in follow_the_tutorial(tmp_path)


@pytest.mark.install
def test_every_lower_bound(wheel, tmp_path):
    """It downloads the oldest torch. Besides the main job, it makes a use of each dependency."""
    extras = PROJECT["project"]["optional-dependencies"]
    wanted = [*PROJECT["project"]["dependencies"], *extras["web"], *extras["parquet"]]
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", each) for each in wanted)
    venv.create(tmp_path, with_pip=True)
    oldest = [each.replace(">=", "==") for each in wanted]
    tools = ["pytest", "httpx", "psutil"]
    run(tmp_path / "bin/pip", "install", "--no-compile", wheel, *oldest, *tools, cwd=tmp_path)
    follow_the_tutorial(tmp_path)
    for command in (
        "export run tagger.onnx",
        "predict run scenes/new --write xmp --engine onnx",
        "quantize run scenes/labels.csv --sample 8",
        "from-names boat house --out words",
        "predict words scenes/new/301.jpg",
        "demo --scenes 200",
    ):
        run(tmp_path / "bin/mlic-fast", *command.split(), cwd=tmp_path)
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    tests = ["tests/test_torch_names.py", "tests/web/test_serve.py", "tests/cli/test_inspect.py"]
    tests += ["tests/systems/test_windows.py", "tests/promises/test_stored_runs.py"]
    # That run's losses are pinned to a thousandth, which holds only for the versions that CI has.
    tests += ["-k", "not (ends_where and format1 and tuned)"]
    run(tmp_path / "bin/python", "-m", "pytest", "-q", *tests, cwd=tmp_path)


def test_the_build_goes_on_without_a_compiler(tmp_path):
    configure = [sys.executable, "-m", "cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path]
    done = subprocess.run(configure, env=os.environ | NO_COMPILER, capture_output=True, text=True)
    assert done.returncode == 0 and "apt install g++" in " ".join(done.stderr.split())
    assert "_cpu" not in (tmp_path / "build.ninja").read_text()
