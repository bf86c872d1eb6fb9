"""Builds csrc/cuda for the host with sanitizers, and runs tests on it in a process of their own."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
SOURCES = ROOT / "csrc" / "cuda"
SUPPORTED = (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("g++")

SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
COMMON = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}", f"-I{ROOT / 'csrc'}"]
FLAGS = {
    "emulator.cpp": ["-O2", "-fcf-protection=none"],
    "module.cu": [
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
        "-fvisibility=hidden",
        '-DMLIC_FAST_ARCHITECTURES="sm_80 sm_90"',
    ],
}
KERNEL_FLAGS = ["-O0", "-g1", *SANITIZE]  # an optimiser would drop a stray load that is never used


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def make(target, command, source=None):
    """Runs g++ unless `target` exists. Its name is a digest of all that goes into it."""
    if not target.exists():
        unfinished = target.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *command, "-o", unfinished], input=source, check=True)
        unfinished.replace(target)
    return target


def build(cache, edits=()):
    """The module's path. An edit (file name, old, new) changes the one place that reads `old`."""
    headers = [*ROOT.glob("csrc/common/*.h"), *SOURCES.glob("*h"), *HERE.glob("*.h")]
    shared = digest(COMMON, [path.read_bytes() for path in sorted(headers)])
    files = {path.name: path for path in [*sorted(SOURCES.glob("*.cu")), HERE / "emulator.cpp"]}
    texts = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    for name, old, new in edits:
        assert texts[name].count(old) == 1, f"{name} must hold {old!r} once"
        texts[name] = texts[name].replace(old, new)

    objects = []
    for name, text in texts.items():
        flags = FLAGS.get(name, KERNEL_FLAGS)
        source = f'#line 1 "{files[name]}"\n{text}'.encode()
        target = cache / f"{name}-{digest(shared, flags, source)}.o"
        objects.append(make(target, [*COMMON, *flags, "-c", "-x", "c++", "-"], source))
    return make(cache / f"{digest(objects)}.so", ["-shared", *SANITIZE, *objects])


def run_pytest(module, *arguments, multiprocessors=4):
    """pytest with `module` as the `cuda` back end. Its output is all in `stdout`."""
    # libstdc++ too, or the sanitizer does not find the function that throws exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0"
        ":malloc_context_size=0:quarantine_size_mb=16",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--capture=sys"]  # a sanitizer's report must outlive the process
    command += ["-p", "tests.kernels.cuda.emulator.plugin", f"--emulated-module={module}"]
    command += [f"--multiprocessors={multiprocessors}", "-k", "cuda", *arguments]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
