cmake_minimum_required(VERSION 3.26)
project(anyattn VERSION 0.2.0 DESCRIPTION "Exact, memory-efficient attention" LANGUAGES CXX)

option(ANYATTN_TESTS "Build the C++ tests" OFF)
option(ANYATTN_EMULATOR "For tests: run the AMD kernels on the host" OFF)
set(ANYATTN_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/JobPool.cmake)
include(cmake/CudaArchs.cmake)
include(cmake/HipArchs.cmake)
include(cmake/ThirdPartyHeaders.cmake)

anyattn_create_job_pool()
if(ANYATTN_EMULATOR)
  set(hip_archs ${ANYATTN_KNOWN_HIP_ARCHS})
else()
  anyattn_choose_hip_archs(hip_archs)
endif()
if(NOT hip_archs)
  anyattn_choose_cuda_archs(cuda_archs)
endif()
anyattn_find_dlpack(dlpack_dir)
find_package(Threads REQUIRED)

if(ANYATTN_SANITIZE)  # whose checks make -O3 take minutes
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${ANYATTN_SANITIZE};-fno-sanitize-recover=all;-g1;-O1>")
  add_link_options(-fsanitize=${ANYATTN_SANITIZE})
endif()

# What every source of ours is compiled with.
add_library(anyattn_internal INTERFACE)
target_include_directories(anyattn_internal INTERFACE cpp cpp/include)
target_include_directories(anyattn_internal SYSTEM INTERFACE ${dlpack_dir})
target_compile_options(anyattn_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# The whole library as object files, which the shared library and the tests each link.
# anyattn_add_objects(target sources...) adds to it.
add_library(anyattn_objects INTERFACE)
target_link_libraries(anyattn_objects INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
function(anyattn_add_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE anyattn_internal)
  target_sources(anyattn_objects INTERFACE $<TARGET_OBJECTS:${target}>)
endfunction()

if(cuda_archs)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each target names its own
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
elseif(hip_archs AND NOT ANYATTN_EMULATOR)
  set(CMAKE_HIP_PLATFORM amd)
  set(CMAKE_HIP_ARCHITECTURES ${hip_archs})
  anyattn_find_hip_compiler()
  enable_language(HIP)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # ROCm is seldom on the loader's path
endif()

add_subdirectory(cpp)
add_custom_target(anyattn_samples)  # kernels that are compiled only to be checked
if(cuda_archs OR hip_archs)
  add_subdirectory(cuda)
endif()
include(cmake/Package.cmake)

if(SKBUILD OR ANYATTN_EMULATOR OR ANYATTN_CHECK_BINDINGS)  # for a wheel, pytest, or only to link
  add_subdirectory(bindings)
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT hip_archs)
  include(tests/cpp/Fuzz.cmake)  # built only on request
endif()
if(ANYATTN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
