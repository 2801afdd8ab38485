"""A STAND-IN for the programs behind Fedora's %pyproject_* macros, run by ./macros.

rpmbuild runs it in the unpacked source. The steps hand their results on in the folder `state`.
"""

import argparse
import importlib
import importlib.machinery
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def patch_dependency(state: Path, override: str) -> None:
    name, action = override.split(":", 1)
    if action != "ignore":
        sys.exit(f"the stand-in knows only the action 'ignore', not {action!r}")
    with (state / "ignored").open("a") as ignored:
        print(canonicalize_name(name), file=ignored)


def is_ignored(state: Path, requirement: str) -> bool:
    ignored = state / "ignored"
    name = canonicalize_name(Requirement(requirement).name)
    return ignored.exists() and name in ignored.read_text().split()


def buildrequires(state: Path) -> None:
    """Print what building and importing the project need, in RPM's words."""
    build_system = tomllib.loads(Path("pyproject.toml").read_text())["build-system"]
    with tempfile.TemporaryDirectory() as folder:
        hook = "import importlib, sys; backend = importlib.import_module(sys.argv[1]); "
        hook += "backend.prepare_metadata_for_build_wheel(sys.argv[2])"
        command = [sys.executable, "-P", "-c", hook, build_system["build-backend"], folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
        run_time = importlib.metadata.Distribution.at(dist_info(Path(folder))).requires or []
    for text in [*build_system["requires"], *run_time]:
        requirement = Requirement(text)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and not is_ignored(state, text):
            name = f"python3dist({canonicalize_name(requirement.name)})"
            for bound in requirement.specifier:
                if bound.operator not in ("<", "<=", ">=", ">"):
                    sys.exit(f"the stand-in cannot translate {text!r}")
                print(name, bound.operator, bound.version)
            if not requirement.specifier:
                print(name)


def wheel(state: Path) -> None:
    options = ["--verbose", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, "-w", state, "."], check=True)


def install(state: Path, site: str) -> None:
    (built,) = state.glob("*.whl")
    target = staged(site)
    options = ["--no-deps", "--no-index", "--no-compile", "--no-cache-dir", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, built], check=True)

    shutil.move(target / "bin", staged("/usr/bin"))
    for script in staged("/usr/bin").iterdir():
        body = script.read_text().partition("\n")[2]
        script.write_text(f"#! {sys.executable} -sP\n{body}")

    # RPM owns these files from here on, so pip's records of them go.
    info = dist_info(target)
    for name in ("RECORD", "REQUESTED", "direct_url.json"):
        (info / name).unlink(missing_ok=True)
    (info / "INSTALLER").write_text("rpm\n")

    headers, blank, description = (info / "METADATA").read_text().partition("\n\n")
    kept = [
        line
        for line in headers.split("\n")
        if not (line.startswith("Requires-Dist:") and is_ignored(state, line.partition(":")[2]))
    ]
    (info / "METADATA").write_text("\n".join(kept) + blank + description)


def save_files(state: Path, site: str, package: str, need_licence: bool) -> None:
    """Write the list for %files, and the list of public modules for the import check."""
    info = dist_info(staged(site))
    declared = importlib.metadata.Distribution.at(info).metadata.get_all("License-File", [])
    licences = {info / "licenses" / name for name in declared}
    if need_licence and not (licences and all(path.is_file() for path in licences)):
        sys.exit("-l was given, but the wheel has no licence file")

    lines = [f"{site}/{package}/"]
    for path in [info, *sorted(info.rglob("*"))]:
        mark = "%dir " if path.is_dir() else "%license " if path in licences else ""
        lines.append(f"{mark}{site}/{path.relative_to(staged(site))}")
    (state / "files").write_text("\n".join(lines) + "\n")

    modules = set()
    for path in staged(site).joinpath(package).rglob("*"):
        if path.name.endswith((".py", importlib.machinery.EXTENSION_SUFFIXES[0])):
            *folders, file = path.relative_to(staged(site)).parts
            module = ".".join([*folders, file.partition(".")[0]]).removesuffix(".__init__")
            if "._" not in module:
                modules.add(module)
    (state / "modules").write_text("\n".join(sorted(modules)))


def check_import(state: Path) -> None:
    for module in (state / "modules").read_text().split():
        print("import", module, file=sys.stderr)
        importlib.import_module(module)


def staged(path: str) -> Path:
    return Path(os.environ["RPM_BUILD_ROOT"] + path)


def dist_info(folder: Path) -> Path:
    (found,) = folder.glob("*.dist-info")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("state", type=Path)
    commands = parser.add_subparsers(required=True)
    for step, names in [
        (patch_dependency, ["override"]),
        (buildrequires, []),
        (wheel, []),
        (install, ["site"]),
        (save_files, ["site", "package"]),
        (check_import, []),
    ]:
        command = commands.add_parser(step.__name__.replace("_", "-"))
        command.set_defaults(step=step)
        for name in names:
            command.add_argument(name)
    commands.choices["save-files"].add_argument("-l", dest="need_licence", action="store_true")

    arguments = vars(parser.parse_args())
    step = arguments.pop("step")
    print(f"STAND-IN for Fedora's %pyproject_{step.__name__}", file=sys.stderr, flush=True)
    arguments["state"].mkdir(exist_ok=True)
    step(**arguments)


if __name__ == "__main__":
    main()
