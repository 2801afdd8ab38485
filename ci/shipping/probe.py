"""Usage: probe.py VERSION HIP_PYTHON. Fails unless that is what this Python has installed."""

import importlib.metadata
import sys
import sysconfig

import nccl.bindings.nccl
from nccl.core import Communicator  # noqa: F401 - loads the compiled modules

hip_python = [each.version for each in importlib.metadata.distributions(name="hip-python")]
found = {
    "version": nccl.__version__,
    "hip-python": hip_python[0] if hip_python else "none",
    "inside the prefix": nccl.__file__.startswith(sys.prefix),
    "GIL": getattr(sys, "_is_gil_enabled", lambda: True)(),
}
expected = [*sys.argv[1:], True, not sysconfig.get_config_var("Py_GIL_DISABLED")]
if list(found.values()) != expected:
    sys.exit(f"the install has {found}, not {expected}")
