# The kernels, through nvcc.

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/keep_ptxas_report.sh)

target_sources(anyattn_gpu_runtime PRIVATE runtime/tensor_map.cpp)
target_link_libraries(anyattn_gpu_runtime PRIVATE CUDA::toolkit)
target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_CUDA)

# The CUDA runtime is linked in, and kept from clashing with a framework's own.
add_library(anyattn_cuda_runtime INTERFACE)
target_link_libraries(anyattn_cuda_runtime INTERFACE CUDA::cudart_static)
target_link_options(anyattn_cuda_runtime INTERFACE LINKER:--exclude-libs,ALL)
target_link_libraries(anyattn_objects INTERFACE anyattn_cuda_runtime)

set(oldest_nvcc 12.6)  # JetPack 6's
if(cuda_archs MATCHES "90a|1[0-9][0-9]")
  set(oldest_nvcc 12.8)
endif()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_nvcc)
  message(FATAL_ERROR "The kernels for ${cuda_archs} need nvcc ${oldest_nvcc} or later, and "
    "${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer one, or ANYATTN_CUDA_ARCHS=none.")
endif()

# Machine code for each architecture, from its own PTX unless it is listed in `from_oldest`. For
# `oldest` also the PTX, which the driver compiles for any later card.
function(anyattn_compile_for target archs)
  target_include_directories(${target} PRIVATE .)
  # NDEBUG in every kind of build: one device assert makes ptxas serialise a kernel's wgmmas.
  target_compile_options(${target} PRIVATE -O3 -DNDEBUG -Xptxas=-v -Xfatbin=-compress-all)
  # For std::array. libcu++'s takes as long to parse as two kernels take to compile.
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  foreach(arch IN LISTS archs)
    set(ptx ${arch})
    if(arch IN_LIST from_oldest)
      set(ptx ${oldest})
    endif()
    target_compile_options(${target} PRIVATE -gencode=arch=compute_${ptx},code=sm_${arch})
    if(arch STREQUAL oldest)
      target_compile_options(${target} PRIVATE -gencode=arch=compute_${arch},code=compute_${arch})
    endif()
  endforeach()
endfunction()

function(anyattn_add_kernels target archs)
  anyattn_add_objects(${target} ${ARGN})
  anyattn_compile_for(${target} "${archs}")
endfunction()

set(portable_archs ${cuda_archs})
list(REMOVE_ITEM portable_archs 90a)
list(SORT portable_archs COMPARE NATURAL)
set(every_arch ${portable_archs})
set(oldest "")

if("90a" IN_LIST cuda_archs)
  anyattn_add_kernels(anyattn_hopper 90a
    hopper/backward/general.cu hopper/backward/plain.cu hopper/split_kv/kernels.cu
    hopper/forward/general.cu hopper/forward/plain.cu hopper/wide/backward.cu hopper/wide/forward.cu
    hopper/shared_bias/kernels.cu hopper/top_k/kernels.cu hopper/jvp/kernels.cu)
  target_compile_definitions(anyattn_core PRIVATE ANYATTN_WITH_HOPPER)
  list(APPEND every_arch 90)
  list(REMOVE_DUPLICATES every_arch)
endif()

if(portable_archs)
  list(GET portable_archs 0 oldest)
  anyattn_add_kernels(anyattn_portable "${portable_archs}" ${portable_sources}
    portable/shared_bias/kernels.cu)
  target_compile_definitions(anyattn_core PRIVATE ANYATTN_PORTABLE_LEVELS=${oldest})
endif()

anyattn_add_kernels(anyattn_every_gpu "${every_arch}" ${every_gpu_sources}
  portable/shared_bias/tf32.cu support/pack_bias.cu)

# Making PTX takes most of nvcc's time. Blackwell's differs, to keep ptxas from spilling.
block()
  if(oldest LESS 90)
    set(from_oldest 86 87 89 90)
  endif()
  anyattn_add_kernels(anyattn_basic "${every_arch}" ${basic_sources})
endblock()

# One file for each other architecture, which is only compiled, for the compiled-code check.
set(sample_archs 86 87 89 100 120)
set(sample_files general plain float32 common plain)
foreach(arch file IN ZIP_LISTS sample_archs sample_files)
  add_library(anyattn_sample_sm${arch} OBJECT EXCLUDE_FROM_ALL portable/dense/${file}.cu)
  target_link_libraries(anyattn_sample_sm${arch} PRIVATE anyattn_internal)
  anyattn_compile_for(anyattn_sample_sm${arch} ${arch})
  add_dependencies(anyattn_samples anyattn_sample_sm${arch})
endforeach()
