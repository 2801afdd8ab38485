"""All that the importable `nccl` package offers programs, as one fact per line.

At a release, renew the record that tests/surface/test_released.py holds later versions to:

    PYTHONPATH=tests python -m support.offered > tests/surface/released.txt
"""

import ast
import contextlib
import importlib
import io
import pkgutil
import re
from pathlib import Path

import nccl
from nccl import _cli
from support import surface

_SHIM = "nccl._hip_compat.cuda_core_shim"
# The source's other single words in capitals are values and placeholders, and SC_ is sysconf's.
VARIABLE = re.compile(r"(?!SC_)[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|RANK|ENVIRONMENT")


def variables_in(folder: Path) -> set[str]:
    """Every string that looks like one, since many reach os.environ through a table."""
    names = set()
    for path in folder.rglob("*"):
        if path.suffix == ".py":
            source = path.read_text(encoding="utf-8")
            tree = ast.parse(re.sub(r"^__all__ = \[[^]]*\]", "", source, flags=re.MULTILINE))
            strings = (each.value for each in ast.walk(tree) if isinstance(each, ast.Constant))
            names.update(each for each in strings if isinstance(each, str))
        elif path.suffix in (".pyx", ".pxi") or path.match("host/*.[ch]"):
            reads = r'(?:getenv\(|environment_number\(|environ(?:\[|\.get\())"(\w+)"'
            names.update(re.findall(reads, path.read_text(encoding="utf-8")))
    return {name for name in names if VARIABLE.fullmatch(name)}


def _help(*command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        _cli.main([*command, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())


def _flags(text: str) -> list[str]:
    spellings = re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE)
    return sorted(set(re.findall(r"(?:^|, )(--?[\w-]+)", "\n".join(spellings), re.MULTILINE)))


def command_facts() -> surface.Facts:
    overview = _help()
    yield from ((f"command:{flag}", "") for flag in _flags(overview))
    for command in re.findall(r"^    ([a-z]\S*)", overview, re.MULTILINE):
        yield from ((f"command:{command}:{flag}", "") for flag in _flags(_help(command)))


def _public_modules() -> list[str]:
    found = (each.name for each in pkgutil.walk_packages(nccl.__path__, "nccl."))
    public = [name for name in found if not re.search(r"\._|-|\.cynccl", name)]
    return ["nccl", *sorted(public), _SHIM, f"{_SHIM}.system", f"{_SHIM}.typing", f"{_SHIM}.utils"]


def python_facts() -> surface.Facts:
    """Unlike `surface.python_facts`, this describes an object wherever it is defined."""
    for path in _public_modules():
        module = importlib.import_module(path)
        yield path, ""
        for name in sorted(getattr(module, "__all__", None) or surface.public_names(module)):
            value = getattr(module, name)
            yield f"{path}.{name}", surface.fact(value)
            if isinstance(value, type) and _describes(path, value):
                for member, text in sorted(surface.members(value).items()):
                    yield f"{path}.{name}.{member}", text


def _describes(path: str, cls: type) -> bool:
    """Whether this is the module to list a class's members under: the first package that has it."""
    packages = (name for name in ("nccl.bindings", "nccl.core", _SHIM))
    homes = (name for name in packages if cls in _classes(importlib.import_module(name)))
    return next(homes, path) == path


def _classes(module: object) -> list[type]:
    values = (getattr(module, name) for name in surface.public_names(module))
    return [value for value in values if isinstance(value, type)]


def facts() -> surface.Facts:
    yield from python_facts()
    yield from surface.c_facts()
    yield from command_facts()
    for name in sorted(variables_in(Path(nccl.__file__).parent)):
        yield f"variable:{name}", ""


if __name__ == "__main__":
    for name, text in facts():
        print(f"{name} {text}".rstrip())
