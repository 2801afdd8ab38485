"""The binaries, the dependencies and the licence. The rest of the metadata is in pyproject.toml."""

import os
import runpy
import sysconfig
from glob import glob

import setuptools
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOST_MODULE = "nccl.libnccl4py-host"
HOST_SONAME = "libnccl4py-host.so"

DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "annotation_typing": False,
    "cdivision": True,
    # Otherwise, from Python 3.14, Ctrl-C in a finalizer turns a later clean exit into a failure.
    "unraisable_tracebacks": False,
    # Built-in functions are the quickest to call, and this format keeps their signatures.
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}
SINCE_CYTHON_3_1 = {"freethreading_compatible": True, "show_performance_hints": False}

# In its usual limits GCC takes few of the engine's `inline` hints, and a call costs a tenth more.
INLINING = [
    "--param=max-inline-insns-single=3000",
    "--param=large-function-growth=1000",
    "--param=early-inlining-insns=400",
    "--param=inline-unit-growth=200",
]


def release_of(tool):
    return tuple(int(part) for part in tool.__version__.split(".")[:2])


def dependencies():
    # For distributions and module systems, which have no hip-python.
    wanted = os.environ.get("NCCL4PY_REQUIRE_HIP_PYTHON") or "1"
    if wanted not in ("0", "1"):
        raise SystemExit(f"NCCL4PY_REQUIRE_HIP_PYTHON must be 0 or 1, not {wanted!r}")
    # It has x86_64 wheels only, and none for free-threaded Python, which no marker can name.
    if wanted == "0" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return ["numpy", "packaging"]
    return ["numpy", "packaging", 'hip-python>=6.2; platform_machine == "x86_64"']


class BuildBinaries(build_ext):
    """Translates the Cython sources, and names the host backend as a plain library."""

    def get_ext_filename(self, fullname):
        if HOST_MODULE.endswith(fullname):
            return os.path.join(*fullname.split(".")[:-1], HOST_SONAME)
        return super().get_ext_filename(fullname)

    def build_extensions(self):
        # Translated here, under build/, so that an sdist never holds generated C.
        import Cython
        from Cython.Build import cythonize

        directives = DIRECTIVES | (SINCE_CYTHON_3_1 if release_of(Cython) >= (3, 1) else {})
        for ext in self.extensions:
            if ext.name != HOST_MODULE:
                (translated,) = cythonize(
                    [ext],
                    build_dir="build",
                    include_path=["src"],
                    compiler_directives=directives,
                    cache="CYTHON_CACHE_DIR" in os.environ,
                )
                ext.sources = translated.sources
        self.parallel = self.parallel or True
        super().build_extensions()


def cython_extension(name, **options):
    return Extension(name, [f"src/{name.replace('.', '/')}.pyx"], **options)


runpy.run_path("src/generate.py", run_name="__main__")
setup(
    # No form of it in pyproject.toml suits setuptools both before and after 77.
    **{"license_expression" if release_of(setuptools) >= (77,) else "license": "Apache-2.0"},
    install_requires=dependencies(),
    cmdclass={"build_ext": BuildBinaries},
    ext_modules=[
        cython_extension("nccl.bindings._internal.native"),
        cython_extension("nccl.bindings._internal.calls"),
        cython_extension("nccl.bindings.cynccl"),
        cython_extension("nccl.core._engine.engine", extra_compile_args=INLINING),
        Extension(
            HOST_MODULE,
            sorted(glob("src/host/*.c")),
            depends=sorted(glob("src/host/*.h")),
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread", f"-Wl,-soname,{HOST_SONAME}"],
        ),
    ],
)
