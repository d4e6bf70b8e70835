# Builds the AMD kernels for the host. The headers here take the place of the intrinsics and of HIP.

anyattn_add_objects(anyattn_emulator
  ${CMAKE_CURRENT_LIST_DIR}/runtime.cpp ${CMAKE_CURRENT_LIST_DIR}/waves.cpp)
target_link_libraries(anyattn_emulator PRIVATE anyattn_hip_api)
target_compile_options(anyattn_emulator PRIVATE -O3 -march=native -fopenmp-simd -fno-sanitize=all)

target_include_directories(anyattn_hip_api INTERFACE ${CMAKE_CURRENT_LIST_DIR})
target_include_directories(anyattn_amd BEFORE PRIVATE ${CMAKE_CURRENT_LIST_DIR})
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
target_compile_options(anyattn_amd PRIVATE -O1 -march=native -w)
if(ANYATTN_SANITIZE MATCHES undefined)
  # The checks that bear on indices. With the rest, the kernels take nearly twice as long to build.
  target_compile_options(anyattn_amd PRIVATE
    -fno-sanitize=undefined -fno-sanitize-address-use-after-scope
    -fsanitize=alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero)
endif()
