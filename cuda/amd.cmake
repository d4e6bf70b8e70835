# The portable kernels for AMD's GPUs: through HIP, or for the emulator as plain C++.

set(sources ${portable_sources} ${every_gpu_sources} ${basic_sources})
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
anyattn_add_objects(anyattn_amd ${sources})
target_include_directories(anyattn_amd PRIVATE .)
# As nvcc allows, the kernels read memory through types other than its own.
target_compile_options(anyattn_amd PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)

list(TRANSFORM hip_archs REPLACE gfx 0x OUTPUT_VARIABLE levels)
list(JOIN levels , levels)
target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_HIP ANYATTN_PORTABLE_LEVELS=${levels})

# What code that calls HIP's runtime is compiled with.
add_library(anyattn_hip_api INTERFACE)
target_compile_definitions(anyattn_hip_api INTERFACE ANYATTN_WITH_HIP __HIP_PLATFORM_AMD__)
target_link_libraries(anyattn_amd PRIVATE anyattn_hip_api)
target_link_libraries(anyattn_gpu_runtime PRIVATE anyattn_hip_api)

if(ANYATTN_EMULATOR)
  include(${PROJECT_SOURCE_DIR}/tests/emulator/Emulator.cmake)
  return()
endif()

if(CMAKE_HIP_COMPILER_VERSION VERSION_LESS 17)
  message(FATAL_ERROR "The AMD kernels need Clang 17 or later, as in ROCm 6, and "
    "${CMAKE_HIP_COMPILER} is ${CMAKE_HIP_COMPILER_VERSION}. Set HIPCXX to a newer one.")
endif()

set_source_files_properties(${sources} PROPERTIES LANGUAGE HIP)
set_target_properties(anyattn_amd PROPERTIES HIP_ARCHITECTURES "${hip_archs}")
target_compile_options(anyattn_amd PRIVATE -O3 -DNDEBUG -nogpulib -Wno-cuda-compat
  # It makes vectors that straddle a struct's members, which then stays in scratch memory.
  -fno-slp-vectorize
  # A kernel's argument is otherwise copied to scratch memory once it has 300 uses.
  "SHELL:-mllvm -instcombine-max-copied-from-constant-users=1000000")

find_path(ANYATTN_HIP_INCLUDE hip/hip_runtime_api.h HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}
  PATH_SUFFIXES include REQUIRED)
find_library(ANYATTN_HIP_LIBRARY amdhip64 HINTS ${CMAKE_HIP_COMPILER_ROCM_LIB}
  ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib REQUIRED)
target_include_directories(anyattn_hip_api SYSTEM INTERFACE ${ANYATTN_HIP_INCLUDE})
target_link_libraries(anyattn_objects INTERFACE ${ANYATTN_HIP_LIBRARY})
