set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/keep_ptxas_report.sh)

anyattn_add_objects(anyattn_cuda_runtime runtime/device.cpp runtime/memory.cpp runtime/tensor_map.cpp)
target_include_directories(anyattn_cuda_runtime PRIVATE .)
target_link_libraries(anyattn_cuda_runtime PRIVATE CUDA::toolkit)
target_include_directories(anyattn_core PRIVATE .)
target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_CUDA)

# The CUDA runtime is linked in, and kept from clashing with a framework's own.
target_link_libraries(anyattn_objects INTERFACE CUDA::cudart_static)
target_link_options(anyattn_objects INTERFACE LINKER:--exclude-libs,ALL)

# One target an architecture.
foreach(arch IN LISTS cuda_archs)
  if(NOT arch STREQUAL "90a")
    message(STATUS "anyattn: there are no kernels for sm${arch}; only 90a (Hopper) has any")
    continue()
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    message(FATAL_ERROR "The Hopper kernels need nvcc 12.8 or later, and ${CMAKE_CUDA_COMPILER} is "
      "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer one, or ANYATTN_CUDA_ARCHS=none.")
  endif()
  anyattn_add_objects(anyattn_sm${arch}
    hopper/general_backward_bf16.cu hopper/general_backward_fp16.cu
    hopper/general_forward_bf16.cu hopper/general_forward_fp16.cu
    hopper/backward_bf16.cu hopper/backward_fp16.cu hopper/forward_bf16.cu hopper/forward_fp16.cu
    hopper/strips_bf16.cu hopper/strips_fp16.cu
    portable/copy.cu portable/pack_bias.cu portable/queue.cu portable/sinks.cu
    portable/statistics.cu portable/sums.cu portable/survey.cu)
  target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_HOPPER)
  target_include_directories(anyattn_sm${arch} PRIVATE .)
  # NDEBUG in every kind of build: one device assert makes ptxas serialise a kernel's wgmmas.
  target_compile_options(anyattn_sm${arch} PRIVATE -gencode=arch=compute_${arch},code=sm_${arch}
    -O3 -DNDEBUG -Xptxas=-v -Xfatbin=-compress-all)
endforeach()
