#!/usr/bin/env bash
# Usage: onnx_test.sh PREFIX PLUGIN PYTHON
# Holds the provider's declarations against the headers of the ONNX Runtime in PREFIX, and runs the C++ example on it.
set -euo pipefail
prefix=$(realpath "$1") plugin=$2 python=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
compile=(c++ -std=c++20 -Wall -Wextra -Werror -isystem "$(dirname "$(find "$prefix/include" -name onnxruntime_c_api.h -print -quit)")")

"${compile[@]}" -fsyntax-only -Wno-ignored-attributes -Isrc -Iinclude tests/package/onnx_abi.cpp
"${compile[@]}" examples/onnx/session.cpp "$prefix/lib/libonnxruntime.so" -Wl,-rpath,"$prefix/lib",--allow-shlib-undefined -o "$work/session"
"$python" - "$work/model.onnx" <<'PYTHON'
import sys, onnx
text = '<ir_version: 10, opset_import: ["": 21]> m (float[1,1,n] x) => (float[1,1,k] y) <float[1,1,2] w = {1,2}> { y = Conv(x, w) }'
onnx.save(onnx.parser.parse_model(text), sys.argv[1])
PYTHON
"$work/session" "$plugin" "$work/model.onnx" | diff <(echo 189) -
