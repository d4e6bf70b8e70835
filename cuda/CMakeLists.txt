# The portable kernels that Hopper has better ones for, and those that every GPU needs.
set(portable_sources
  portable/plain_bf16.cu portable/plain_fp16.cu portable/general_bf16.cu portable/general_fp16.cu)
set(every_gpu_sources
  portable/float32.cu portable/common_bf16.cu portable/common_fp16.cu
  portable/decoding_bf16.cu portable/decoding_fp16.cu portable/helpers/pieces.cu
  portable/helpers/copy.cu portable/helpers/append.cu portable/helpers/merge.cu
  portable/helpers/queue.cu portable/helpers/sinks.cu portable/helpers/statistics.cu
  portable/helpers/sums.cu portable/helpers/survey.cu)

anyattn_add_objects(anyattn_gpu_runtime runtime/device.cpp runtime/memory.cpp)
target_include_directories(anyattn_gpu_runtime PRIVATE .)
target_include_directories(anyattn_core PRIVATE .)

if(cuda_archs)
  include(nvidia.cmake)
else()
  include(amd.cmake)
endif()
