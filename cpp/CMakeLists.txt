set(commit "")
if(EXISTS "${PROJECT_SOURCE_DIR}/.git")
  execute_process(COMMAND git describe --always --dirty --abbrev=12 --exclude=*
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE commit
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(commit STREQUAL "")
  set(commit unknown)
endif()
if(EXISTS "${PROJECT_SOURCE_DIR}/.git/logs/HEAD")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/.git/logs/HEAD")
endif()
if(cuda_archs)
  set(cuda_compiler "nvcc ${CMAKE_CUDA_COMPILER_VERSION}")
elseif(ANYATTN_EMULATOR)
  set(hip_compiler "HIP emulated")
elseif(hip_archs)
  set(hip_compiler "HIP ${CMAKE_HIP_COMPILER_ID} ${CMAKE_HIP_COMPILER_VERSION}")
endif()
configure_file(build_facts.h.in build_facts.h @ONLY)

file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} core/families/*.cpp)
anyattn_add_objects(anyattn_core
  backends.cpp
  core/api/append_kv.cpp
  core/api/attention.cpp
  core/api/info.cpp
  core/api/merge.cpp
  ${families}
  core/plan/device.cpp
  core/plan/execute.cpp
  core/plan/features.cpp
  core/plan/obstacle.cpp
  core/plan/planner.cpp
  core/plan/workspace.cpp
  core/validate/build_problem.cpp
  core/validate/folding.cpp
  core/validate/index_values.cpp
  core/validate/overlap.cpp
  core/validate/qkv.cpp
  core/validate/score_options.cpp
  core/validate/tensor.cpp
  core/validate/tensor_rules.cpp
  core/validate/workload.cpp
  cpu/host.cpp
  cpu/inference.cpp
  cpu/memory.cpp
  cpu/scratch.cpp
  cpu/sorted_lists.cpp
  cpu/tasks.cpp
  cpu/thread_pool.cpp)
set_source_files_properties(cpu/inference.cpp cpu/memory.cpp PROPERTIES
  COMPILE_DEFINITIONS ANYATTN_ISA=baseline COMPILE_OPTIONS -Wno-psabi)
target_include_directories(anyattn_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

anyattn_add_objects(anyattn_c_api
  c_api/arguments.cpp c_api/functions.cpp c_api/results.cpp c_api/status.cpp)

# The CPU kernels, once for each instruction set. Vectors wider than a register pass only between
# inlined functions, so the warning about their calling convention does not apply.
function(anyattn_add_cpu_kernels isa target)
  anyattn_add_objects(anyattn_${isa} cpu/kernels.cpp)
  target_compile_definitions(anyattn_${isa} PRIVATE
    ANYATTN_ISA=${isa} ANYATTN_TARGET=${target} ANYATTN_LIST=${isa}_kernels)
  string(TOUPPER ${isa} name)
  target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_${name})
  target_compile_options(anyattn_${isa} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  # Tuned for some processors, GCC would leave a product's smallest patch unfused. A row's bits
  # would then depend on which patch it falls in.
  target_compile_options(anyattn_${isa} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
  if(NOT ANYATTN_SANITIZE)
    target_compile_options(anyattn_${isa} PRIVATE -O3)
  endif()
endfunction()

anyattn_add_cpu_kernels(baseline kBaseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  anyattn_add_cpu_kernels(avx2 kAvx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" ANYATTN_ASSEMBLES_AMX)
  if(ANYATTN_EMULATOR)  # any processor with AVX2 then has AMX, and none has AVX-512
    anyattn_add_cpu_kernels(amx kAmx -mavx2 -mfma -DANYATTN_USES_AMX -fno-sanitize=undefined)
    target_include_directories(anyattn_amx BEFORE PRIVATE ../tests/emulator)
    target_compile_definitions(anyattn_core PRIVATE ANYATTN_EMULATES_AMX)
  else()
    anyattn_add_cpu_kernels(avx512 kAvx512 ${avx512})
    if(LINUX AND ANYATTN_ASSEMBLES_AMX)
      anyattn_add_cpu_kernels(amx kAmx ${avx512} -mavx512bf16 -DANYATTN_USES_AMX)
    endif()
  endif()
endif()
