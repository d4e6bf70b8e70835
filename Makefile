# Each target but test-gpu does its own set-up: a virtual environment in .venv, and incremental builds
# in build/.
PYTHON ?= python3
PYTEST_ARGS ?=
GPU_WORKERS ?= 12
FUZZ_ARGS ?= -seed=1 -runs=100000
EMULATED_TESTS ?= $(addprefix tests/test_,$(addsuffix .py,emulator cards plans pages append garbage draft_mask amx jvp short_sequences)) \
  tests/test_split_kv.py::test_no_tile_is_left_out_when_all_are_bound_by_memory

BIN := $(CURDIR)/.venv/bin
CALLERS_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
# Other projects' code, which only the slow tests see: a folder for each requirements file.
PROJECTS := $(CURDIR)/.venv/projects
PROJECT_LISTS := $(filter-out build dev,$(patsubst requirements-%.txt,%,$(wildcard requirements-*.txt)))
NATIVE_SOURCES = $(shell git ls-files -co --exclude-standard '*.h' '*.c' '*.cpp' '*.cu' '*.cuh' '*.hip')

# The caches lie outside the checkout and know files by relative paths, so every checkout shares them.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/anyattn
export TORCHINDUCTOR_CACHE_DIR ?= $(CACHE)/inductor
test-python test-slow: export JAX_COMPILATION_CACHE_DIR ?= $(CACHE)/xla
test-python test-slow: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS ?= 0
export MYPY_CACHE_DIR ?= $(CACHE)/mypy
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CMAKE_CUDA_COMPILER_LAUNCHER ?= $(CMAKE_CXX_COMPILER_LAUNCHER)
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# Hash the files themselves. nvcc -E shows one architecture's code, and would hide a change to another's.
export CCACHE_DEPEND := 1

.PHONY: demo test test-all test-gpu test-python test-slow test-cpp test-package test-compiled
.PHONY: test-samples test-rocm test-emulated test-fuzz test-rust lint lint-python lint-native lint-all
.PHONY: build sanitized emulator format clean
unexport MAKEFLAGS  # -j runs targets side by side; each build has its own job pool

demo: build .venv/.installed
	$(BIN)/python examples/demo.py

# The quick set.

test: test-compiled test-package test-cpp test-python

test-compiled: build .venv/.installed
	$(BIN)/python tools/check_compiled.py build/python

test-package: build
	$(BIN)/cmake --install build/python --component cpp --prefix $(CURDIR)/build/prefix
	nm -D --defined-only build/prefix/lib*/libanyattn.so >build/exports.txt
	! grep -vE ' (_Z(NK?|T[ISV]N)7anyattn|anyattn_|ANYATTN_)' build/exports.txt
	! grep -E '7anyattn(4core|3cpu|5c_api)' build/exports.txt
	for name in $$(grep -oE 'anyattn_\w+\(' cpp/include/anyattn/c_api.h | tr -d '('); do \
	  grep -q " $$name@" build/exports.txt || { echo "$$name is not exported"; exit 1; }; done
	$(BIN)/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	grep -q 'std=c++17 .*triangle.cpp' build/example/compile_commands.json
	$(BIN)/cmake --build build/example
	$(BIN)/ctest --test-dir build/example --output-on-failure
	$(BIN)/cmake -S examples/c -B build/example-c -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix
	$(BIN)/cmake --build build/example-c
	$(BIN)/ctest --test-dir build/example-c --output-on-failure

test-cpp: sanitized
	$(BIN)/ctest --test-dir build/sanitized --output-on-failure

test-python: build .venv/.installed
	$(BIN)/python -m pytest -m 'not slow' $(PYTEST_ARGS)

# The rest.

test-all: test lint-all test-samples test-rocm test-emulated test-fuzz test-rust test-slow

# Importing vLLM or SGLang patches PyTorch, so their tests run apart.
test-slow: build .venv/.installed $(PROJECT_LISTS:%=.venv/projects/%/.installed)
	PYTHONPATH=$(PROJECTS)/vllm $(BIN)/python -m pytest -m slow tests/test_vllm.py $(PYTEST_ARGS)
	PYTHONPATH=$(PROJECTS)/sglang $(BIN)/python -m pytest -m slow tests/test_sglang.py $(PYTEST_ARGS)
	ANYATTN_TEST_PROJECTS=$(PROJECTS) PYTHONPATH=$(PROJECTS)/projects:$(PROJECTS)/proteins \
	  $(BIN)/python -m pytest -m slow --ignore tests/test_vllm.py --ignore tests/test_sglang.py \
	  $(PYTEST_ARGS)

test-samples: test-compiled test-package  # which read the tree that this builds in
	$(BIN)/cmake --build build/python --target anyattn_samples
	$(BIN)/python tools/check_compiled.py build/python

ifeq ($(shell command -v rustc),)
test-rust:
	@echo "Skipped $@: it needs rustc."
else
test-rust: test-package
	folder=$$(dirname $(CURDIR)/build/prefix/lib*/libanyattn.so) && \
	  rustc --edition 2021 -D warnings examples/rust/attention.rs -o build/example-rust \
	  -L $$folder -C link-arg=-Wl,-rpath,$$folder
	build/example-rust
endif

ifeq ($(shell command -v clang++-22),)
test-rocm test-fuzz:
	@echo "Skipped $@: it needs the Debian packages that .ci/run lists."
else
test-fuzz: test-samples  # which builds in the same tree
	$(BIN)/cmake --build build/python --target anyattn_fuzzer
	cd build/python && ./fuzz_planner -max_len=512 -len_control=0 -timeout=10 -verbosity=0 \
	  -print_funcs=0 $(FUZZ_ARGS)

test-rocm: .venv/.build-tools
	$(BIN)/cmake -S . -B build/rocm -G Ninja -C cmake/DebianRocm.cmake -DANYATTN_CUDA_ARCHS=none \
	  -DANYATTN_HIP_ARCHS="gfx950;gfx942;gfx90a" -DANYATTN_CHECK_BINDINGS=ON -DCMAKE_BUILD_TYPE=None
	$(BIN)/cmake --build build/rocm
	$(BIN)/python tools/check_rocm.py build/rocm
endif

# Python itself has no sanitizer, so their libraries go in first.
test-emulated: build emulator .venv/.installed
	$(BIN)/ctest --test-dir build/emulator --output-on-failure
	EMULATOR_BUILD=$(CURDIR)/build/emulator ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(BIN)/python -m pytest -m emulated --capture=sys $(EMULATED_TESTS) $(PYTEST_ARGS)

# Tests the anyattn that the caller's Python has installed. It builds and fetches nothing.
test-gpu:
	PATH="$(CALLERS_PATH)" $(PYTHON) -m pytest -m gpu --require-gpu -n $(GPU_WORKERS) $(PYTEST_ARGS)

# Linters.

lint: lint-python lint-native

lint-python: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-native: build build/emulator/build.ninja .venv/.installed
	$(BIN)/python tools/check_includes.py
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/python tools/tidy.py

lint-all: lint
	$(BIN)/python tools/tidy.py --all

format: .venv/.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Builds and the environment.

build: .venv/.build-tools
	@echo "Building anyattn. That can take 15 minutes on two cores; the log is build/python.log."
	@mkdir -p build
	@$(BIN)/python -m pip install -v --no-build-isolation --no-deps -Cbuild-dir=build/python -e . \
	  >build/python.log 2>&1 || { tail -n 60 build/python.log; exit 1; }
	@grep -E -- '-- anyattn:|warning' build/python.log || true

sanitized emulator: %: build/%/build.ninja
	$(BIN)/cmake --build build/$@

build/sanitized/build.ninja: FLAVOUR := -DANYATTN_CUDA_ARCHS=none -DANYATTN_HIP_ARCHS=none
build/emulator/build.ninja: FLAVOUR := -DANYATTN_EMULATOR=ON
build/sanitized/build.ninja build/emulator/build.ninja: | .venv/.build-tools
	$(BIN)/cmake -S . -B $(@D) -G Ninja -DANYATTN_TESTS=ON -DANYATTN_SANITIZE=address,undefined $(FLAVOUR)

# In two steps, so that the build need not wait for the frameworks.
.venv/.build-tools: requirements-build.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=23.1' -r requirements-build.txt
	touch $@

.venv/.installed: requirements-dev.txt .venv/.build-tools
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

.venv/projects/%/.installed: requirements-%.txt .venv/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) -r $<
	touch $@

# The source archive, which has its tests too. Nothing is compiled.
.venv/projects/flash-attn/.installed: requirements-flash-attn.txt .venv/.installed
	rm -rf $(@D)
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE $(BIN)/python -m pip download --quiet --no-deps \
	  --no-build-isolation --dest $(@D) -r $<
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components=1 --exclude=csrc
	touch $@

clean:
	rm -rf build
