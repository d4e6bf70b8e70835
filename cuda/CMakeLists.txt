# The portable kernels that Hopper has better ones for, and those that every GPU needs.
set(portable_sources portable/dense/plain.cu portable/dense/general.cu portable/split_kv/prefill.cu)
set(every_gpu_sources
  portable/split_kv/decoding.cu portable/dense/float32.cu portable/split_kv/sparse.cu
  support/kernels.cu)
# More of those, which gain little from the instructions of later cards.
set(basic_sources portable/dense/common.cu portable/sparse/kernels.cu portable/split_kv/float32.cu)

anyattn_add_objects(anyattn_gpu_runtime runtime/device.cpp runtime/memory.cpp)
target_include_directories(anyattn_gpu_runtime PRIVATE .)
target_include_directories(anyattn_core PRIVATE .)

if(cuda_archs)
  include(nvidia.cmake)
else()
  include(amd.cmake)
endif()
