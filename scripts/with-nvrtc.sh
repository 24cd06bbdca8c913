#!/usr/bin/env bash
# Usage: with-nvrtc.sh VENV COMMAND...
# Runs the command where it can find NVRTC. With no CUDA toolkit here, that is NVIDIA's wheel, installed into VENV.
set -euo pipefail
venv=$1
shift

if [[ -n ${TILEFOLD_NVRTC:-} ]] || compgen -G '/usr/local/cuda/lib64/libnvrtc.so.1[23]' >/dev/null ||
  [[ $(/sbin/ldconfig -p) == *libnvrtc.so.1[23]* ]]; then
  exec "$@"
fi

# What NVRTC 13 compiles needs driver 580 or later.
wheel='nvidia-cuda-nvrtc>=13,<14' library=libnvrtc.so.13
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true)
if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
  wheel=nvidia-cuda-nvrtc-cu12 library=libnvrtc.so.12
fi
"$venv/bin/uv" pip install --quiet --python "$venv" "$wheel"
TILEFOLD_NVRTC=$(find "$(realpath "$venv")" -name "$library" -print -quit)
# NVRTC opens its library of built-ins by name.
LD_LIBRARY_PATH=$(dirname "$TILEFOLD_NVRTC")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export TILEFOLD_NVRTC LD_LIBRARY_PATH
exec "$@"
