"""Usage: windows-python.py FOLDER. Puts conda-forge's Python 3.12 for Windows there, with Microsoft's C++ libraries."""

import asyncio
import sys

import rattler


async def install(folder: str) -> None:
    packages = await rattler.solve(["conda-forge"], ["python=3.12"], platforms=["win-64", "noarch"])
    await rattler.install(packages, folder, platform=rattler.Platform("win-64"), show_progress=False)


asyncio.run(install(sys.argv[1]))
