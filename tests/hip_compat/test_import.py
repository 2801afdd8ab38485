"""What `import nccl` does to the `cuda` package, and which HIP runtime hip-python then drives."""

import shutil
from importlib.metadata import distributions

import pytest

from support import hip_libraries, stand_in
from support.compiler import c_compiler
from support.scripts import run_script
from support.stand_in import needs_hip_python

SHIM_ON = {"NCCL4PY_CUDA_SHIM": None}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.skipif(any(distributions(name="cuda-core")), reason="NVIDIA's cuda-core is installed")
def test_every_module_and_name_resolves_lazily():
    run_script(
        """
        import importlib.util, sys
        import nccl
        assert "cuda.core" in sys.modules and importlib.util.find_spec("cuda.core")
        import cuda.core, cuda.core._memory._buffer, cuda.core.experimental.utils
        assert not hasattr(cuda.core, "__wrapped__")
        assert "Device" in dir(cuda.core)
        assert "nccl._hip_compat.cuda_core_shim" not in sys.modules

        from nccl._hip_compat import cuda_core_shim as shim
        assert cuda.core.experimental is cuda.core is sys.modules["cuda.core.experimental"]
        assert cuda.core.experimental.utils.StridedMemoryView is shim.utils.StridedMemoryView
        assert cuda.core.system.get_num_devices is shim.system.get_num_devices
        assert cuda.core.typing.IsStreamType is cuda.core._stream.IsStreamT is shim.IsStreamT
        assert cuda.core._memory._buffer.DevicePointerT is cuda.core.typing.DevicePointerType
        for name in [name for name in sys.modules if name.startswith("cuda.core")]:
            exec(f"from {name} import *")
        assert (Device, Stream, Event) == (shim.Device, shim.Stream, shim.Event)
        assert (Buffer, MemoryResource) == (shim.Buffer, shim.MemoryResource)
        try:
            cuda.core.Program
        except AttributeError as error:
            assert "HIP shim" in str(error)
        else:
            raise SystemExit("an unknown name resolved")
        assert "hip" not in sys.modules
        """,
        env=SHIM_ON,
    )


def test_importing_maps_no_rocm_library():
    hip, rccl = stand_in.libraries()
    run_script(
        """
        import sys
        import nccl.core
        from cuda.core import Buffer, Device, Stream, system, utils
        maps = open("/proc/self/maps").read()
        assert "librccl" not in maps and "libamdhip64" not in maps and "hip" not in sys.modules
        """,
        env={**SHIM_ON, "NCCL_LIBRARY": rccl, "LD_LIBRARY_PATH": hip.parent},
    )


@pytest.mark.parametrize("value", ["0", "Off "])
def test_a_variable_opts_out(value):
    source = "import nccl, sys; assert 'cuda' not in sys.modules and 'cuda.core' not in sys.modules"
    run_script(source, env={"NCCL4PY_CUDA_SHIM": value})


def test_a_function_that_names_a_module_of_the_shim_travels_to_a_new_process():
    pytest.importorskip("cloudpickle")
    send = """
        import cloudpickle, nccl
        from cuda.core import system
        print(cloudpickle.dumps(lambda: system.get_num_devices()).hex())
        """
    receive = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1]))())"
    env = {**SHIM_ON, "NCCL4PY_BACKEND": "host"}
    assert run_script(receive, run_script(send, env=env).stdout, env=env).stdout == "1\n"


@pytest.mark.parametrize("when", ["before", "after"])
def test_other_cuda_packages_import_whenever_they_join_the_path(tmp_path, when):
    write(tmp_path, {"cuda/other/__init__.py": "answer = 42", "cuda/core/__init__.py": ""})
    steps = ["sys.path.append(sys.argv[1])", "import nccl"][:: 1 if when == "before" else -1]
    check = "import cuda.other, cuda.core; assert cuda.other.answer == 42 and cuda.core.Device"
    run_script("; ".join(["import sys", *steps, check]), tmp_path, env=SHIM_ON)


def test_a_cuda_package_with_code_runs_only_when_used(tmp_path):
    write(tmp_path, {"cuda/__init__.py": "print('cuda ran'); answer = 42", "cuda/other.py": ""})
    source = """
        import nccl
        print("nccl is imported")
        import cuda.other, cuda.core
        assert cuda.answer == 42 and cuda.core.Device
        """
    assert run_script(source, cwd=tmp_path, env=SHIM_ON).stdout == "nccl is imported\ncuda ran\n"


def test_a_script_named_cuda_is_not_run(tmp_path):
    write(tmp_path, {"cuda.py": "raise SystemExit('cuda.py ran')"})
    run_script("import nccl; from cuda.core import Device", cwd=tmp_path, env=SHIM_ON)


def test_a_cuda_core_that_was_imported_first_stays(tmp_path):
    write(tmp_path, {"cuda/__init__.py": "", "cuda/core/__init__.py": "Device = 'theirs'"})
    source = """
        import sys, cuda.core, nccl
        assert cuda.core.Device == sys.modules["cuda.core"].Device == "theirs"
        assert "cuda.core.utils" not in sys.modules
        """
    run_script(source, cwd=tmp_path, env=SHIM_ON)


def test_without_hip_python_every_module_imports_and_device_says_what_to_install():
    source = """
        import importlib, pkgutil, sys
        sys.modules.update(hip=None, torch=None, cupy=None)
        import nccl
        for module in pkgutil.walk_packages(nccl.__path__, "nccl."):
            if "-" not in module.name and "__main__" not in module.name:
                importlib.import_module(module.name)
        from nccl._hip_compat.cuda_core_shim import Device
        Device()
        """
    env = {"NCCL4PY_BACKEND": None}
    error = run_script(source, env=env, check=False).stderr.splitlines()[-1]
    assert error.startswith("ModuleNotFoundError: Device, Stream and Event need hip-python")
    assert "pip install" in error


DRIVE = """
import ctypes, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path)
from nccl import _library
from nccl._hip_compat.cuda_core_shim import Device
Device(1).set_current()
Device().create_stream().sync()  # made through hip-python, and queried without it
(path,) = _library.mapped("libamdhip64")
device = ctypes.c_int()
ctypes.CDLL(path).hipGetDevice(ctypes.byref(device))
assert device.value == 1
print(path)
"""


def drive(*preloaded, **variables):
    """The one HIP runtime that a process has after using Device, with no program on its PATH."""
    clean = {"NCCL4PY_BACKEND": None, "NCCL_LIBRARY": None, "ROCM_PATH": None, "PATH": ""}
    return run_script(DRIVE, *preloaded, env={**clean, **variables}).stdout.strip()


@pytest.fixture(scope="module")
def other_rocm(tmp_path_factory):
    """A second ROCm, which hip-python would choose if left to itself."""
    c_compiler()
    root = tmp_path_factory.mktemp("rocm")
    hip_libraries.build_hip(root / "lib", "libamdhip64.so")
    return {"ROCM_PATH": root, "LD_LIBRARY_PATH": root / "lib"}


@needs_hip_python
def test_hip_python_drives_the_runtime_that_is_already_loaded(other_rocm):
    hip, _ = stand_in.libraries()
    assert drive(hip, **other_rocm) == str(hip.resolve())


@needs_hip_python
def test_hip_python_drives_the_runtime_that_rccl_will_use(other_rocm):
    hip, rccl = stand_in.libraries()
    assert drive(NCCL_LIBRARY=rccl, **other_rocm) == str(hip.resolve())


@needs_hip_python
@pytest.mark.host
def test_hip_python_finds_a_runtime_that_has_only_a_versioned_name(tmp_path):
    (tmp_path / "lib64").mkdir(exist_ok=True)
    installed = shutil.copy(stand_in.libraries()[0], tmp_path / "lib64")
    assert drive(ROCM_PATH=tmp_path) == installed


@needs_hip_python
@pytest.mark.host
def test_without_any_runtime_the_error_says_what_to_install():
    source = """
        from nccl._hip_compat.cuda_core_shim import HIPError, system
        from nccl import _library
        _library.find_hip = lambda: None
        try:
            system.get_num_devices()
        except HIPError as error:
            print(error.status, error)
        """
    output = run_script(source, env={"NCCL4PY_BACKEND": None}).stdout
    assert output.startswith("100 ") and "Install ROCm" in output and "BACKEND=host" in output
