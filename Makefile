# Each target does its own set-up on Debian or Ubuntu: system packages by apt, Python packages into $(VENV).
#   make run        build the tilefold command, then check and time layers of real decoders on the best device here
#   make test       the C++ and the Python tests; test-cpp and test-python run one part
#   make test-arm   the C++ tests, cross-compiled for aarch64 and run under qemu-user, with and without sdot
#   make test-asan  the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-tsan  the threaded ones under ThreadSanitizer
#   make test-onnx  the provider against ONNX Runtime's own headers, from C++, and on its oldest release
#   make test-old-nvrtc  the GPU kernels, compiled by the oldest NVRTC
#   make test-emulated  the GPU's C++ tests that match EMULATED, on the emulator, for each of ARCHS
#   make test-large the slow tier: tensors of gigabytes, on the CPU and on a GPU if there is one
#   make fuzz       libFuzzer on layers, suites and tuning files, for FUZZ_SECONDS each
#   make dist       a source distribution, and a wheel built from it and repaired by auditwheel, in dist/
#   make test-wheel installs that wheel outside the checkout, once for each of TORCHES, and checks it
#   make dist-windows  the wheel for x86-64 Windows, cross-built, in dist/
#   make test-windows  the C++ tests and that wheel's Python tests, under Wine
#   make lint       clang-format, clang-tidy, ruff and mypy; make format applies the formatters

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
ARGS ?=
FUZZ_SECONDS ?= 600
ARCHS ?= sm_90 sm_89 sm_75
EMULATED ?= Cuda|Gpu
TORCHES ?= none 2.9 2.16

CONFIGURE = cmake -S . -G Ninja --log-level=WARNING $(CMAKE_FLAGS)
CTEST = ctest --parallel $(JOBS) --output-on-failure --no-tests=error --timeout 600
PIP_INSTALL = $(VENV)/bin/uv pip install --quiet --python $(VENV)
WITH_NVRTC = scripts/with-nvrtc.sh $(VENV)
# Tests neither read nor fill the user's caches.
OWN_CACHE = TILEFOLD_CACHE_DIR=$(abspath $(BUILD))/cache
HAS_GPU = $(wildcard /dev/nvidiactl /dev/dxg)
SOURCES = $(shell find include src cli python tests examples bench -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# Builds that exist only to be checked compile a folder at a time.
CONFIGURE_UNITY = $(CONFIGURE) -DCMAKE_UNITY_BUILD=ON
ALL_PARTS = -DTILEFOLD_BUILD_CLI=ON -DTILEFOLD_BUILD_TESTS=ON -DTILEFOLD_BUILD_PYTHON=ON \
  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
SANITIZE = $(CONFIGURE_UNITY) -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None -DTILEFOLD_WARNINGS_AS_ERRORS=OFF \
  -DCMAKE_CXX_COMPILER_LAUNCHER= -DTILEFOLD_BUILD_ONNX=OFF
WINDOWS_PYTHON = $(abspath $(BUILD))-windows-python
FOR_WINDOWS = -DCMAKE_TOOLCHAIN_FILE=$(abspath cmake/x86_64-windows.cmake) -DCMAKE_UNITY_BUILD=ON \
  -DTILEFOLD_WINDOWS_PYTHON=$(WINDOWS_PYTHON) -DTILEFOLD_GOOGLETEST_SOURCE=/usr/src/googletest

.PHONY: run cli test test-cpp test-python test-arm test-asan test-tsan test-large test-shared test-wheel fuzz dist
.PHONY: test-emulated test-old-nvrtc test-onnx everything cross-compile lint format clean build-tools test-tools arm-tools clang-tools
.PHONY: dist-windows test-windows compile-windows windows-tools
.NOTPARALLEL:

run: cli $(if $(HAS_GPU),$(VENV)/bin/uv)
	$(if $(HAS_GPU),$(WITH_NVRTC)) $(BUILD)/tilefold bench $(ARGS)

cli: build-tools
	$(CONFIGURE) -B $(BUILD) -DTILEFOLD_BUILD_CLI=ON
	cmake --build $(BUILD) --parallel $(JOBS) --target tilefold_cli

test: test-cpp test-python

test-cpp: everything
	$(OWN_CACHE) $(WITH_NVRTC) $(CTEST) --test-dir $(BUILD)

test-python: everything
	$(OWN_CACHE) PYTHONPATH=$(abspath $(BUILD))/python $(WITH_NVRTC) $(VENV)/bin/python -m pytest -q

everything: test-tools $(VENV)/.installed
	$(CONFIGURE) -B $(BUILD) $(ALL_PARTS)
	cmake --build $(BUILD) --parallel $(JOBS)

cross-compile: arm-tools
	$(CONFIGURE_UNITY) -B $(BUILD)-arm --toolchain cmake/aarch64-linux-gnu.cmake -DTILEFOLD_BUILD_TESTS=ON \
	  -DTILEFOLD_GOOGLETEST_SOURCE=/usr/src/googletest -DCMAKE_CXX_COMPILER_LAUNCHER=
	cmake --build $(BUILD)-arm --parallel $(JOBS)

test-arm: cross-compile
	$(OWN_CACHE) QEMU_CPU=max $(CTEST) --test-dir $(BUILD)-arm
	$(OWN_CACHE) QEMU_CPU=cortex-a53 $(CTEST) --test-dir $(BUILD)-arm --tests-regex 'Quantized|CpuInt8.Thin'

test-large: everything
	$(OWN_CACHE) $(WITH_NVRTC) $(BUILD)/tests/tilefold_large_tests --gtest_filter='*Slow.*' $(ARGS)

# `test` has the newest release.
test-onnx: everything
	$(PIP_INSTALL) py-rattler
	test -e $(BUILD)-onnx/cpp/include || $(VENV)/bin/python scripts/conda-install.py $(BUILD)-onnx/cpp linux-64 'onnxruntime-cpp ==1.24.2 *_cpu'
	tests/package/onnx_test.sh $(BUILD)-onnx/cpp $(BUILD)/python/tilefold/onnx/libtilefold_onnx.so $(VENV)/bin/python
	env -u UV_CONSTRAINT $(PIP_INSTALL) --no-deps --target $(BUILD)-onnx/oldest onnxruntime==1.23.2
	$(OWN_CACHE) PYTHONPATH=$(abspath $(BUILD))/python:$(BUILD)-onnx/oldest TILEFOLD_TEST_SEEDS=20 $(VENV)/bin/python -m pytest -q \
	  tests/python/onnx --ignore tests/python/onnx/test_onnx_exports.py

# The oldest compiler that the README allows.
test-old-nvrtc: everything
	env -u UV_CONSTRAINT $(PIP_INSTALL) --no-deps --target $(BUILD)-nvrtc nvidia-cuda-nvrtc-cu12==12.0.140
	$(OWN_CACHE) TILEFOLD_NVRTC=$(abspath $(BUILD))-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 $(CTEST) --test-dir $(BUILD) \
	  --tests-regex 'CudaCompile.(Each|Unsigned)|EveryKernelCompiles'

# Leaves out the tests that need cubins, and those that take it many minutes.
test-emulated: everything
	for arch in $(ARCHS); do \
	  TILEFOLD_ARCH=$$arch TILEFOLD_TEST_SANITIZED=1 TILEFOLD_TEST_SEEDS=$${TILEFOLD_TEST_SEEDS:-8} $(WITH_NVRTC) \
	    tests/fake_driver/emulate.sh $(BUILD) $(CTEST) --test-dir $(BUILD) --tests-regex '$(EMULATED)' \
	    --exclude-regex 'Compile|Planning|^Gpu|LongSums|LongGradients|Past2To26' || exit; \
	done

# Only the linking differs, so it shares the usual build.
test-shared: everything
	$(CONFIGURE) -B $(BUILD) -DBUILD_SHARED_LIBS=ON
	$(CTEST) --test-dir $(BUILD) --tests-regex '^Package'; status=$$?; \
	  $(CONFIGURE) -B $(BUILD) -DBUILD_SHARED_LIBS=OFF && exit $$status

# Leaves out the tests whose time is NVRTC's, and those that take minutes unoptimised.
test-asan: clang-tools
	$(SANITIZE) -B $(BUILD)-asan -DTILEFOLD_SANITIZE=address,undefined -DTILEFOLD_BUILD_TESTS=ON
	cmake --build $(BUILD)-asan --parallel $(JOBS)
	$(OWN_CACHE) TILEFOLD_TEST_SEEDS=$${TILEFOLD_TEST_SEEDS:-6} $(CTEST) --test-dir $(BUILD)-asan \
	  --exclude-regex 'Compile|SplitsAndRuns|LongSums|NeedsThreePrograms|^Reference.Algorithm'

test-tsan: clang-tools
	$(SANITIZE) -B $(BUILD)-tsan -DTILEFOLD_SANITIZE=thread -DTILEFOLD_BUILD_TESTS=ON
	cmake --build $(BUILD)-tsan --parallel $(JOBS)
	$(OWN_CACHE) TSAN_OPTIONS=atexit_sleep_ms=0 $(CTEST) --test-dir $(BUILD)-tsan

fuzz: clang-tools
	$(SANITIZE) -B $(BUILD)-fuzz -DTILEFOLD_SANITIZE=address,undefined -DTILEFOLD_BUILD_FUZZERS=ON -DCMAKE_CXX_FLAGS=-O1
	cmake --build $(BUILD)-fuzz --parallel $(JOBS)
	tests/fuzz/run.sh $(BUILD)-fuzz $(FUZZ_SECONDS)

dist: build-tools $(VENV)/bin/uv
	@scripts/apt-install.sh python3-dev
	$(PIP_INSTALL) auditwheel patchelf
	CMAKE_ARGS="$(CMAKE_FLAGS)" scripts/make-dist.sh $(VENV) $(BUILD)-dist

test-wheel: dist
	tests/package/wheel_test.sh $(VENV) dist/*linux*.whl $(TORCHES)

# The tests are configured in the wheel's own build, so that they run the very objects that it has.
dist-windows: windows-tools
	rm -f dist/*win_amd64.whl
	CMAKE_ARGS="$(FOR_WINDOWS) $(CMAKE_FLAGS)" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(VENV)/bin/uv build --quiet --wheel \
	  --python $(VENV) --no-build-isolation -C build-dir=$(BUILD)-windows -C wheel.tags=cp312-abi3-win_amd64 \
	  -C cmake.define.TILEFOLD_BUILD_CLI=ON -C cmake.define.TILEFOLD_BUILD_TESTS=ON
	tests/package/windows_imports_test.sh dist/*win_amd64.whl

test-windows: dist-windows
	@scripts/apt-install.sh wine wine64
	cmake --build $(BUILD)-windows --parallel $(JOBS)
	tests/package/wine_test.sh $(VENV) $(WINDOWS_PYTHON) $(BUILD)-windows dist/*win_amd64.whl $(JOBS)

# Compiles and links every part, unoptimised.
compile-windows: windows-tools
	$(CONFIGURE) -B $(BUILD)-windows-check $(FOR_WINDOWS) $(ALL_PARTS) -DCMAKE_BUILD_TYPE=Check -DCMAKE_CXX_COMPILER_LAUNCHER=
	cmake --build $(BUILD)-windows-check --parallel $(JOBS)

# clang-tidy reads every source of this architecture's build, a folder at a time, and the project's headers through them.
# It reads a template only where that is used, which spares it most of the standard library.
lint: test-tools $(VENV)/.installed
	@scripts/apt-install.sh clang-format clang-tidy
	@clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(CONFIGURE_UNITY) -B $(BUILD)-lint $(ALL_PARTS)
	sed -n 's|^ *"file": "\(.*\)".*|\1|p' $(BUILD)-lint/compile_commands.json | grep -v -e /nanobind-static -e /embedded_sources \
	  | sort -u | xargs -d '\n' -P $(JOBS) -n 1 clang-tidy -p $(BUILD)-lint --config-file=.clang-tidy --quiet --extra-arg=-w \
	    --extra-arg=-fno-caret-diagnostics --extra-arg=-fdelayed-template-parsing
	clang-tidy --quiet --extra-arg=-fno-caret-diagnostics examples/cpp/*.cpp -- -std=c++20 -Iinclude \
	  $$(pkg-config --cflags openblas)

format: $(VENV)/.installed
	@scripts/apt-install.sh clang-format
	@clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format .

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,arm asan onnx tsan fuzz lint dist windows windows-check windows-python) dist

build-tools:
	@scripts/apt-install.sh g++ cmake ninja-build libcli11-dev nlohmann-json3-dev libfmt-dev

test-tools: build-tools
	@scripts/apt-install.sh libgtest-dev libopenblas-dev pkg-config python3-dev

arm-tools: test-tools
	@scripts/apt-install.sh g++-aarch64-linux-gnu qemu-user googletest

clang-tools: test-tools
	@scripts/apt-install.sh clang libclang-rt-dev

windows-tools: build-tools $(VENV)/bin/uv
	@scripts/apt-install.sh clang lld g++-mingw-w64-x86-64-posix googletest unzip
	$(PIP_INSTALL) nanobind scikit-build-core py-rattler
	test -e $(WINDOWS_PYTHON)/python.exe || $(VENV)/bin/python scripts/conda-install.py $(WINDOWS_PYTHON) win-64 python=3.12

$(VENV)/bin/uv:
	@scripts/apt-install.sh python3-venv ca-certificates
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check uv

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/uv
	@echo "Installing the Python packages that the tests need; PyTorch is a download of about 3 GB"
	$(PIP_INSTALL) -r pyproject.toml --extra test nanobind ruff mypy
	touch $@
