"""nvcc builds the kernels with no warnings and no spills, and the build obeys its variables."""

import os
import shutil
import subprocess
import sys

import pybind11
import pytest

from tests.kernels.cuda.emulator.host import ROOT, SOURCES

slow = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
# Tools that pip installed lie beside the interpreter, whether or not its environment is active.
TOOLS = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120


def run(*command, **variables):
    ours = ("MLIC_FAST_CUDA", "TORCH_CUDA_ARCH_LIST")
    environment = {k: v for k, v in os.environ.items() if k not in ours} | {"PATH": TOOLS}
    done = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=False
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def configure(folder, **variables):
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    options += ["-DMLIC_FAST_WERROR=1"]
    return run("cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *options, **variables)


def compile_strictly(source, architecture, folder, *flags):
    strict = ["-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage"]
    target = [f"-arch={architecture}", "-cubin", "-o", folder / "kernels.cubin"]
    return run("nvcc", "-std=c++17", f"-I{ROOT / 'csrc'}", *strict, *target, *flags, source)


@needs_nvcc
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("graph_attention_backward.cu", "sm_90"),  # the closest to its limit of registers
        # What the driver makes of the PTX on the oldest card.
        *(
            pytest.param(path.name, "sm_75", marks=slow)
            for path in sorted(SOURCES.glob("*.cu"))
            if path.name != "module.cu"
        ),
    ],
)
def test_no_warnings_and_no_spills(tmp_path, name, architecture):
    assert compile_strictly(SOURCES / name, architecture, tmp_path) == (0, "")


@slow
@needs_nvcc
def test_a_planted_spill_is_caught(tmp_path):
    text = (SOURCES / "interaction_linear.cu").read_text(encoding="utf-8")
    source = tmp_path / "spills.cu"
    source.write_text(text.replace("(kThreads, 2)", "(kThreads, 8)"), encoding="utf-8")
    status, output = compile_strictly(source, "sm_90", tmp_path)
    assert status != 0 and "spilled" in output


@slow
@needs_nvcc
def test_the_whole_module_builds_cleanly_and_loads(tmp_path):
    status, output = configure(tmp_path, MLIC_FAST_CUDA="1")
    assert status == 0, output
    status, output = run("cmake", "--build", tmp_path, "--target", "_cuda")
    assert status == 0 and "warning" not in output, output

    (module,) = tmp_path.rglob("_cuda*.so")
    script = "import _cuda; print(_cuda.architectures)"
    loaded = run(sys.executable, "-c", script, PYTHONPATH=str(module.parent))
    assert loaded == (0, "sm_80 sm_90 compute_75")
    # Neither needing a CUDA library nor offering its own copy to torch.
    assert "libcuda" not in run("readelf", "--dynamic", module)[1]
    assert " cuda" not in run("nm", "--dynamic", module)[1]


@slow
@pytest.mark.parametrize(
    ("variables", "fails", "message"),
    [
        ({"MLIC_FAST_CUDA": "0"}, False, "not built: MLIC_FAST_CUDA=0"),
        ({"CUDACXX": "/bin/false"}, False, "not built: no nvcc"),
        ({"CUDACXX": "/bin/false", "MLIC_FAST_CUDA": "1"}, True, "cannot be built: no nvcc"),
        ({"MLIC_FAST_CUDA": "maybe"}, True, "must be 0 or 1"),
    ],
)
def test_turning_cuda_on_and_off(tmp_path, variables, fails, message):
    status, output = configure(tmp_path, **variables)
    assert bool(status) == fails and message in output, output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "[80-real;90-real;75-virtual]"),
        ("8.6", "[86-real]"),
        ("7.0 7.5;9.0a 12.0+PTX", "[75-real;90a-real;120-real;120-virtual]"),
        ("Ampere;8.0", "[80-real;86-real;86-virtual]"),
        ("Pascal Volta Hopper", "[90-real;90-virtual]"),
        ("sm_90", "takes entries such as 8.0 or 9.0+PTX; got 'sm_90'"),
    ],
)
def test_the_list_of_architectures(tmp_path, text, expected):
    script = tmp_path / "print.cmake"
    script.write_text(
        f'include("{SOURCES / "architectures.cmake"}")\n'
        'cuda_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" found)\n'
        'message("[${found}]")\n',
        encoding="utf-8",
    )
    assert expected in run("cmake", "-P", script, TORCH_CUDA_ARCH_LIST=text)[1]
