# Each target does its own set-up: a virtual environment in .venv, and incremental builds in build/.
PYTHON ?= python3
PYTEST_ARGS ?=
FUZZ_ARGS ?= -seed=1 -runs=100000
EMULATED_TESTS ?= $(addprefix tests/test_,$(addsuffix .py,emulator cards plans pages append garbage tiles))

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
NATIVE_SOURCES = $(shell git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cu' '*.cuh' '*.hip')

.PHONY: demo test test-python test-cpp test-package test-compiled test-rocm test-emulated
.PHONY: test-fuzz build sanitized lint format clean
unexport MAKEFLAGS  # -j runs targets side by side; each build has its own job pool

demo: build
	$(BIN)/python examples/demo.py

test: test-compiled test-rocm test-emulated test-cpp test-package test-fuzz test-python

test-python: build
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-compiled: build
	$(BIN)/cmake --build build/python --target anyattn_samples
	$(BIN)/python tools/check_compiled.py build/python

ifeq ($(shell command -v clang++-19),)
test-rocm test-fuzz:
	@echo "Skipped $@: it needs the Debian packages that .ci/run lists."
else
test-fuzz: test-compiled  # which builds in the same tree
	$(BIN)/cmake --build build/python --target anyattn_fuzzer
	cd build/python && ./fuzz_planner -max_len=512 -len_control=0 -timeout=10 -verbosity=0 \
	  -print_funcs=0 $(FUZZ_ARGS)

test-rocm: .venv/.installed
	$(BIN)/cmake -S . -B build/rocm -G Ninja -C cmake/DebianRocm.cmake -DANYATTN_CUDA_ARCHS=none \
	  -DANYATTN_HIP_ARCHS="gfx942;gfx90a" -DANYATTN_CHECK_BINDINGS=ON -DCMAKE_BUILD_TYPE=None
	$(BIN)/cmake --build build/rocm
	$(BIN)/python tools/check_rocm.py build/rocm
endif

# Python itself has no sanitizer, so their libraries go in first.
test-emulated: build sanitized
	EMULATOR_BUILD=$(CURDIR)/build/sanitized ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(BIN)/python -m pytest -m emulated --capture=sys $(EMULATED_TESTS) $(PYTEST_ARGS)

test-cpp: sanitized
	$(BIN)/ctest --test-dir build/sanitized --output-on-failure

test-package: build
	$(BIN)/cmake --install build/python --component cpp --prefix $(CURDIR)/build/prefix
	nm -D --defined-only build/prefix/lib*/libanyattn.so >build/exports.txt
	! grep -vE ' _Z(NK?|T[ISV]N)7anyattn' build/exports.txt && ! grep -E '7anyattn(4core|3cpu)' build/exports.txt
	$(BIN)/cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(BIN)/cmake --build build/example
	$(BIN)/ctest --test-dir build/example --output-on-failure

build: .venv/.installed
	@echo "Building anyattn. The first time takes a few minutes; the log is build/python.log."
	@mkdir -p build
	@$(BIN)/python -m pip install -v --no-build-isolation --no-deps -Cbuild-dir=build/python -e . \
	  >build/python.log 2>&1 || { tail -n 60 build/python.log; exit 1; }
	@grep -E -- '-- anyattn:|warning' build/python.log || true

sanitized: build/sanitized/build.ninja
	$(BIN)/cmake --build build/sanitized

build/sanitized/build.ninja: | .venv/.installed
	$(BIN)/cmake -S . -B build/sanitized -G Ninja -DANYATTN_TESTS=ON -DANYATTN_EMULATOR=ON \
	  -DANYATTN_SANITIZE=address,undefined

lint: build build/sanitized/build.ninja
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python tools/check_includes.py
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	sh tools/tidy.sh

format: .venv/.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

.venv/.installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=23.1'
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

clean:
	rm -rf build
