# The fuzzer needs Clang, and the kernels' real tables need this build's compilers. So Clang compiles
# the core again, and takes the rest of the library's objects as they are.

find_program(ANYATTN_CLANG NAMES clang++-22 clang++)
if(NOT ANYATTN_CLANG)
  return()
endif()

set(flags -std=c++20 -O1 -gline-tables-only -fno-sanitize-recover=all
  -fsanitize=fuzzer,address,undefined -I${PROJECT_SOURCE_DIR}/cpp -I${PROJECT_SOURCE_DIR}/cpp/include
  -I${dlpack_dir})
get_target_property(sources anyattn_core SOURCES)
list(FILTER sources INCLUDE REGEX "^core/")
list(REMOVE_ITEM sources core/api/info.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/cpp/)
set(objects "")
foreach(source IN LISTS sources ITEMS ${CMAKE_CURRENT_LIST_DIR}/fuzz_planner.cpp)
  get_filename_component(name ${source} NAME_WE)
  set(object ${PROJECT_BINARY_DIR}/fuzz_${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
    COMMAND ${ANYATTN_CLANG} ${flags} -MD -MF ${object}.d -c ${source} -o ${object} VERBATIM)
  list(APPEND objects ${object})
endforeach()

# From an archive, the linker takes only what the core lacks.
add_library(anyattn_archive STATIC EXCLUDE_FROM_ALL)
target_link_libraries(anyattn_archive PRIVATE anyattn_objects)
set_target_properties(anyattn_archive PROPERTIES LINKER_LANGUAGE CXX)
if(cuda_archs)
  set(runtime $<TARGET_FILE:CUDA::cudart_static>)
endif()
add_custom_command(OUTPUT fuzz_planner DEPENDS ${objects} anyattn_archive VERBATIM
  COMMAND ${ANYATTN_CLANG} ${flags} ${objects} $<TARGET_FILE:anyattn_archive> ${runtime} -o fuzz_planner)
add_custom_target(anyattn_fuzzer DEPENDS fuzz_planner)
