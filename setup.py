"""The binaries and the dependencies. The rest of the metadata is in pyproject.toml."""

import os
import runpy
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOST_MODULE = "nccl.libnccl4py-host"
HOST_SONAME = "libnccl4py-host.so"

DIRECTIVES = {
    "language_level": 3,
    "freethreading_compatible": True,
    "auto_pickle": False,
    "annotation_typing": False,
    "cdivision": True,
    # Built-in functions are the quickest to call, and this format keeps their signatures.
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
    "show_performance_hints": False,
}

# In its usual limits GCC takes few of the engine's `inline` hints, and a call costs a tenth more.
INLINING = [
    "--param=max-inline-insns-single=1000",
    "--param=early-inlining-insns=400",
    "--param=inline-unit-growth=200",
]

DEPENDENCIES = ["numpy", "packaging"]
# hip-python has x86_64 wheels only, and none for free-threaded Python, which no marker can name.
if not sysconfig.get_config_var("Py_GIL_DISABLED"):
    DEPENDENCIES.append('hip-python>=6.2; platform_machine == "x86_64"')


class BuildBinaries(build_ext):
    """Translates the Cython sources, and names the host backend as a plain library."""

    def get_ext_filename(self, fullname):
        if HOST_MODULE.endswith(fullname):
            return os.path.join(*fullname.split(".")[:-1], HOST_SONAME)
        return super().get_ext_filename(fullname)

    def build_extensions(self):
        # Translated here, under build/, so that an sdist never holds generated C.
        from Cython.Build import cythonize

        for ext in self.extensions:
            if ext.name != HOST_MODULE:
                (translated,) = cythonize(
                    [ext],
                    build_dir="build",
                    include_path=["src"],
                    compiler_directives=DIRECTIVES,
                    cache="CYTHON_CACHE_DIR" in os.environ,
                )
                ext.sources = translated.sources
        self.parallel = self.parallel or True
        super().build_extensions()


def cython_extension(name, **options):
    return Extension(name, [f"src/{name.replace('.', '/')}.pyx"], **options)


runpy.run_path("src/generate.py", run_name="__main__")
setup(
    install_requires=DEPENDENCIES,
    cmdclass={"build_ext": BuildBinaries},
    ext_modules=[
        cython_extension("nccl.bindings._internal.native"),
        cython_extension("nccl.bindings._internal.calls"),
        cython_extension("nccl.bindings.cynccl"),
        cython_extension("nccl.core._calls.engine", extra_compile_args=INLINING),
        Extension(
            HOST_MODULE,
            sorted(glob("src/host/*.c")),
            depends=sorted(glob("src/host/*.h")),
            extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread", f"-Wl,-soname,{HOST_SONAME}"],
        ),
    ],
)
