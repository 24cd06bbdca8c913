#!/usr/bin/env bash
# Usage: wheel_test.sh VENV WHEEL TORCH...
# Installs the wheel into a new environment for each PyTorch version, or "none", and runs check_installed.py there:
# outside the checkout, and with no compiler on the path. VENV has uv, and the Python to use.
set -euo pipefail
venv=$(realpath "$1") wheel=$(realpath "$2")
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(dirname "$0")/check_installed.py" "$work"
cd "$work"
for torch; do
  "$venv/bin/uv" venv --quiet --python "$venv" "$work/$torch"
  packages=("$wheel")
  [[ $torch == none ]] || packages+=("torch==$torch.*")
  "$venv/bin/uv" pip install --quiet --only-binary :all: --python "$work/$torch" "${packages[@]}"
  env -i PATH="$work/$torch/bin" TILEFOLD_CACHE_DIR="$work/cache" python check_installed.py
done
