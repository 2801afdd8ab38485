"""Print, as RPM Provides, what the Debian root that this runs in really holds."""

import importlib.metadata
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

from packaging.utils import canonicalize_name


def provides():
    python = sysconfig.get_python_version()
    yield f"python(abi) = {python}"
    for distribution in importlib.metadata.distributions():
        for prefix in ("python3", f"python{python}"):
            yield f"{prefix}dist({canonicalize_name(distribution.name)}) = {distribution.version}"

    folder = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
    libraries = [path for path in folder.glob("*.so.*") if not path.is_symlink()]
    command = ["/usr/lib/rpm/elfdeps", "--provides", *libraries]
    yield from subprocess.check_output(command, text=True).splitlines()
    # No tool reports this one: it says that the loader is glibc's, from 2006 or later.
    yield "rtld(GNU_HASH)"

    yield from (path for path in ("/bin/sh", "/usr/bin/python3") if Path(path).exists())
    if shutil.which("gcc"):
        yield "gcc"
    if Path(sysconfig.get_path("include"), "Python.h").exists():
        yield f"python3-devel = {platform.python_version()}"


for capability in sorted(set(provides())):
    print("Provides:", capability)
