#!/usr/bin/env bash
# Usage: make-dist.sh VENV SCRATCH
# Fills dist/ with a source distribution and the wheel that it builds for VENV's Python. VENV has uv and auditwheel.
set -euo pipefail
venv=$(realpath "$1") scratch=$2
export PATH=$venv/bin:$PATH
rm -rf dist/*.tar.gz dist/*linux*.whl "$scratch"
mkdir -p "$scratch/source"
uv build --quiet --python "$venv" --sdist --out-dir dist
tar -xf dist/*.tar.gz -C "$scratch/source" --strip-components 1
# With the Makefile's name for the compiler and its place for the build, ccache recognises the objects.
CXX=${CXX:-c++} uv build --quiet --python "$venv" --wheel --out-dir "$scratch" -C build-dir=build \
  -C cmake.define.TILEFOLD_BUILD_CLI=ON "$scratch/source"
auditwheel repair --wheel-dir dist "$scratch"/*.whl
