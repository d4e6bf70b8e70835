# Initial settings (cmake -C) for the ROCm of Debian 12, whose packages .ci/run lists. It compiles and
# links for every architecture, but its runtime is older than the MI300X.

set(CMAKE_HIP_COMPILER clang++-22 CACHE FILEPATH "")
set(CMAKE_HIP_COMPILER_ROCM_ROOT /usr CACHE PATH "")
set(CMAKE_HIP_COMPILER_ROCM_LIB /usr/lib/x86_64-linux-gnu CACHE PATH "")
set(CMAKE_HIP_FLAGS -nogpulib CACHE STRING "")
execute_process(COMMAND clang++-22 --rtlib=compiler-rt -print-libgcc-file-name
  OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
set(CLANGRT_BUILTINS ${builtins} CACHE FILEPATH "")
