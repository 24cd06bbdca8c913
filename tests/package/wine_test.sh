#!/usr/bin/env bash
# Usage: wine_test.sh VENV PYTHON BUILD WHEEL JOBS
# Runs BUILD's C++ tests under Wine, then has pip install the wheel into the Windows Python in the folder PYTHON,
# and runs the Python tests. VENV has uv.
set -euo pipefail
venv=$(realpath "$1") python=$(realpath "$2") build=$(realpath "$3") wheel=$(realpath "$4") jobs=$5
packages=$python/Lib/site-packages
export WINEPREFIX=$build/wine WINEDEBUG=-all TILEFOLD_CACHE_DIR=$build/cache LC_ALL=C.UTF-8

# Wine's own C++ libraries lack what PyTorch needs, and it would offer to download .NET and a browser.
export WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml="
# Wine 8 cannot answer what OpenMP asks about the cores, nor what Python asks WMI about the system.
export KMP_AFFINITY=disabled
rm -f "$python/DLLs/_wmi.pyd"
winecfg -v win10
# One server for all the programs, which would otherwise each wait for Windows to start.
wineserver --wait && wineserver --persistent && wineboot
trap 'wineserver --kill' EXIT

"$venv/bin/uv" pip install --quiet --python "$venv" --python-platform windows --python-version 3.12 --only-binary :all: \
  --target "$packages" -r pyproject.toml --extra test pip 'nvidia-cuda-nvrtc>=13,<14'

WINEPATH=$(winepath --windows "$packages/nvidia/cu13/bin/x86_64") \
  ctest --test-dir "$build" --parallel "$jobs" --output-on-failure --no-tests=error --timeout 600

# Python cannot take over a file as its standard stream from Wine 8, but it can a pipe.
windows_python() { true | wine "$python/python.exe" "$@" 2>&1 | cat; }
windows_python -m pip install --quiet --no-index --no-deps --force-reinstall --no-warn-script-location "$wheel"
windows_python tests/package/check_installed.py "$build/tests/fake_driver"
# Those models come from packages whose Rust needs bcryptprimitives.dll, which Wine 8 lacks.
windows_python -m pytest -q -p no:cacheprovider --ignore tests/python/onnx/test_onnx_exports.py
