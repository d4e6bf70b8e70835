#!/bin/sh
# Runs clang-tidy on all host C++, with the flags of the builds that `make lint` configures.
set -eu
jobs=$(getconf _NPROCESSORS_ONLN)
tidy() { xargs -r -P "$jobs" -n 1 clang-tidy --quiet --extra-arg=-Wno-unknown-warning-option "$@"; }
sources() { git ls-files -co --exclude-standard "$@"; }

sources 'cpp/*.cpp' 'bindings/*.cpp' | tidy -p build/python
if grep -q anyattn_gpu_runtime build/python/compile_commands.json; then
  sources 'cuda/*.cpp' | tidy -p build/python
fi
# clang-tidy's wheel lacks libFuzzer's header.
sources 'tests/*.cpp' 'examples/*.cpp' ':!tests/cpp/fuzz_*' | tidy -p build/sanitized
