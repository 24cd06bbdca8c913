"""Usage: conda-install.py FOLDER PLATFORM PACKAGE. Puts a package of conda-forge there, with all that it needs."""

import asyncio
import os
import sys

import rattler


async def install(folder: str, platform: str, package: str) -> None:
    system = rattler.VirtualPackage.detect() if platform == str(rattler.Platform.current()) else []
    packages = await rattler.solve(["conda-forge"], [package], platforms=[platform, "noarch"], virtual_packages=system)
    await rattler.install(packages, folder, platform=rattler.Platform(platform), show_progress=False)


asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash the interpreter while it shuts down
