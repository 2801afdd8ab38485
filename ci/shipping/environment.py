"""Usage: environment.py CACHE SUBDIR SPEC... PREFIX. Installs packages of conda-forge."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(cache: Path, subdir: str, specs: list[str], prefix: str) -> None:
    machine = {"__glibc": os.environ["GLIBC"], "__linux": "4.18", "__unix": "0"}
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        platforms=[rattler.Subdir(subdir), "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in machine.items()
        ],
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=cache / "pkgs",
        platform=rattler.Subdir(subdir),
        execute_link_scripts=False,
        show_progress=False,
    )


cache, subdir, *specs, prefix = sys.argv[1:]
asyncio.run(install(Path(cache), subdir, specs, prefix))
os._exit(0)  # py-rattler's threads can crash an interpreter that is shutting down.
