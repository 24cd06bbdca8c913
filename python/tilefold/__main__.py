"""The `tilefold` command of an installation, also `python -m tilefold`: starts the program where it finds NVRTC."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from . import _nvrtc, _system

_LEFT_OUT = """\
tilefold: this installation was built without the command, which needs the C++ libraries CLI11, nlohmann-json and fmt.
Install them (on Debian or Ubuntu: apt-get install libcli11-dev nlohmann-json3-dev libfmt-dev), then tilefold again."""


def main() -> NoReturn:
    program = Path(__file__).with_name("bin") / _system.COMMAND
    if not program.is_file():
        print(_LEFT_OUT, file=sys.stderr)
        sys.exit(2)
    folders = [str(folder) for name in _system.NVRTC for folder in _nvrtc.folders_with(name)]
    if folders:
        os.environ[_system.LIBRARY_PATH] = os.pathsep.join(filter(None, [os.getenv(_system.LIBRARY_PATH), *folders]))
    _system.become([str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
