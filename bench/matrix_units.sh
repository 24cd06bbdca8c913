#!/bin/sh
# Checks and times the kernels of AMX, AVX-512 BF16, i8mm and bfmmla on a processor that has them.
# Usage, after `make test-cpp`: bench/matrix_units.sh [BUILD]
set -eu
build=${1:-build}
suite=$(dirname "$0")/workloads/cpu.jsonl

# These take every product that the processor has.
TILEFOLD_TEST_SEEDS=${TILEFOLD_TEST_SEEDS:-500} "$build/tests/tilefold_tests" --gtest_filter='CpuBfloat16.*:CpuInt8.*:CpuGradients.ProductsOfBfloat16'

# Each algorithm is held against the reference before it is timed. Look for direct:bf16, matrix:int8 and wgrad:bf16.
"$build/tilefold" bench "$suite" --device cpu --all --seconds 0.02 --dtype bf16
"$build/tilefold" bench "$suite" --device cpu --all --seconds 0.02 --dtype uint8
"$build/tilefold" bench "$suite" --device cpu --all --seconds 0.02 --dtype bf16 --pass weight_gradient
if grep -qs amx_bf16 /proc/cpuinfo; then
  # Without AMX, direct:bf16 runs on AVX-512 BF16.
  TILEFOLD_ISA=avx512 "$build/tilefold" bench "$suite" --device cpu --all --seconds 0.02 --dtype bf16
fi
