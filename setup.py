"""Hands the native build to CMake and Ninja. CMakeLists.txt describes it."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """Builds every module at once. CMake decides which of them this machine can build."""

    def build_extensions(self) -> None:
        build = Path(self.build_temp).resolve()
        modules = [Path(self.get_ext_fullpath(module.name)).resolve() for module in self.extensions]
        for module in modules:
            module.unlink(missing_ok=True)  # or a module that is now turned off would be shipped
        # --fresh: the tools of an earlier isolated build are gone, and CMake would cache them.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", Path(__file__).parent, "-B", build]
        options = {
            "Python_EXECUTABLE": Path(sys.executable).as_posix(),
            "pybind11_DIR": Path(pybind11.get_cmake_dir()).as_posix(),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": modules[0].parent.as_posix(),
            "MLIC_FAST_WERROR": os.environ.get("MLIC_FAST_WERROR", "0"),
        }
        subprocess.run([*configure, *(f"-D{k}={v}" for k, v in options.items())], check=True)
        subprocess.run(["cmake", "--build", build], check=True)


setup(
    ext_modules=[
        Extension("mlic_fast._cpu", sources=[], optional=True),
        Extension("mlic_fast._cuda", sources=[], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
