"""Compile the kernels: `tables` once, and the tuned ones once for each instruction set.

FASTPG_CHECKED=1 builds with Cython's bounds checks and AddressSanitizer, for the tests.
"""

import os
import sysconfig
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("fastpg/_kernels")
CHECKED = os.environ.get("FASTPG_CHECKED") == "1"
SANITIZE = ["-fsanitize=address", "-DFASTPG_CHECKED"] if CHECKED else []
FAST = ["-O3", "-g0", "-fno-math-errno", "-fno-wrapv", "-falign-loops=32"]
FLAGS = ["-O1", "-g1", *SANITIZE] if CHECKED else FAST

BUILDS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma"]


def kernel(name, build=None):
    extension = Extension(
        ".".join(filter(None, [*KERNELS.parts, build, name])),
        [str(KERNELS / f"{name}.pyx")],
        include_dirs=[str(KERNELS), np.get_include()],
        depends=[str(KERNELS / "simd.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, "-pthread", *BUILDS.get(build, [])],
        extra_link_args=[*SANITIZE, "-pthread"],
    )
    directives = {
        "language_level": 3,
        "boundscheck": CHECKED,
        "initializedcheck": CHECKED,
        "wraparound": False,
        "cdivision": True,
        "auto_pickle": False,
    }
    folder = Path("build", "checked" if CHECKED else "cython", build or "")
    return cythonize(extension, build_dir=str(folder), compiler_directives=directives)[0]


class ParallelBuild(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()


tuned = [kernel(name, build) for name in ("exact", "sampling") for build in BUILDS]
setup(ext_modules=[*tuned, kernel("tables")], cmdclass={"build_ext": ParallelBuild})
