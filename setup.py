"""Drives CMake and ninja. CMakeLists.txt describes the build."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
LOCATE_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"


def find_torch() -> Path | None:
    """The user's torch, which pip's PYTHONPATH hides from the build, or else the one that pip fetched for it."""
    outside_pip = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outside_pip, os.environ):
        if origin := subprocess.check_output([sys.executable, "-c", LOCATE_TORCH], env=environment, text=True).strip():
            return Path(origin).parent
    return None


class CMakeBuild(build_ext):
    def run(self) -> None:
        import pybind11

        package = (ROOT if self.inplace or self.editable_mode else Path(self.build_lib).resolve()) / "moe_kernels"
        settings = {
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_ROOT": find_torch(),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.check_call(["cmake", "-S", ROOT, "-B", self.build_temp, "-G", "Ninja", "--fresh", *definitions])
        subprocess.check_call(["cmake", "--build", self.build_temp])


# A checkout's `bench` is installed as `moe_kernels.bench`.
benchmarks = [f"moe_kernels.{name}" for name in find_packages(include=["bench", "bench.*"])]

setup(
    packages=find_packages(include=["moe_kernels", "moe_kernels.*"]) + benchmarks,
    package_dir={"moe_kernels": "moe_kernels", "moe_kernels.bench": "bench"},
    ext_modules=[Extension("moe_kernels._build", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if find_torch() else ["torch>=2.10"],
)
