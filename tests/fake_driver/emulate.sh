#!/usr/bin/env bash
# Usage: emulate.sh BUILD COMMAND...
# Runs the command with the emulator as its GPU. Its kernels are PTX, so they have a cache of their own.
set -euo pipefail
folder=$(realpath "$1")/tests/fake_driver
shift

export TILEFOLD_TEST_NVRTC=${TILEFOLD_NVRTC:-$(compgen -G '/usr/local/cuda/lib64/libnvrtc.so.1[23]' || echo libnvrtc.so)}
export TILEFOLD_NVRTC=$folder/libptx_compiler.so TILEFOLD_CACHE_DIR=$folder/cache
export LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$@"
