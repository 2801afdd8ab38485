"""The package's imports go one way."""

import graphlib
import re
from pathlib import Path

from support.scripts import ROOT

SOURCE = ROOT / "src"
IMPORT = re.compile(r"^\s*(?:from (nccl[\w.]*) import (\([^)]*\)|.*)|import (nccl[\w.]*))", re.M)


def module_of(path: Path) -> str:
    if path.suffix == ".pxi":
        path = next(each for each in path.parent.glob("*.pyx") if path.name in each.read_text())
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_one_that_imports_it():
    paths = [path for kind in ("py", "pyx", "pxi") for path in SOURCE.glob(f"nccl/**/*.{kind}")]
    imports = {module_of(path): set() for path in paths}
    for path in paths:
        for package, names, plain in IMPORT.findall(path.read_text()):
            wanted = [f"{package}.{name}" for name in re.findall(r"(?<!as )\b\w+|\*", names)]
            found = {name if name in imports else package for name in wanted} or {plain}
            imports[module_of(path)] |= found - {module_of(path)}
        imports[module_of(path)].update(re.findall(r'LazyModule\("(.+)"\)', path.read_text()))
    assert "nccl.core._lifecycle.owner" in imports["nccl.core._lifecycle.link"]
    graphlib.TopologicalSorter(imports).prepare()  # It names any cycle.
