# The shared library and its CMake package: the install component "cpp".

include(CMakePackageConfigHelpers)

add_library(anyattn SHARED)
add_library(anyattn::anyattn ALIAS anyattn)
target_link_libraries(anyattn PRIVATE anyattn_objects)
target_compile_features(anyattn PUBLIC cxx_std_20)
set(includes "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>" $<BUILD_INTERFACE:${dlpack_dir}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(anyattn PUBLIC ${includes})
if(LINUX)
  set(exports ${PROJECT_BINARY_DIR}/exports.map)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/exports.map.in ${exports} @ONLY)
  target_link_options(anyattn PRIVATE LINKER:--version-script=${exports})
  set_target_properties(anyattn PROPERTIES LINK_DEPENDS ${exports})
endif()
# No SOVERSION: a C program runs with every later release. exports.map.in versions the C++ symbols.
set_target_properties(anyattn PROPERTIES LINKER_LANGUAGE CXX)

# The same library, for a program that anyattn::anyattn must not raise to C++20.
add_library(anyattn_cxx17 INTERFACE)
add_library(anyattn::cxx17 ALIAS anyattn_cxx17)
set_target_properties(anyattn_cxx17 PROPERTIES EXPORT_NAME cxx17)
target_link_libraries(anyattn_cxx17 INTERFACE $<LINK_ONLY:anyattn>)
target_compile_features(anyattn_cxx17 INTERFACE cxx_std_17)
target_include_directories(anyattn_cxx17 INTERFACE ${includes})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/anyattn)
write_basic_package_version_file(anyattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS anyattn anyattn_cxx17 EXPORT anyattn COMPONENT cpp)
install(EXPORT anyattn FILE anyattnConfig.cmake NAMESPACE anyattn:: DESTINATION ${package_dir}
  COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/anyattnConfigVersion.cmake DESTINATION ${package_dir}
  COMPONENT cpp)
install(DIRECTORY cpp/include/anyattn ${dlpack_dir}/dlpack TYPE INCLUDE COMPONENT cpp)
# DLPack is under the same licence as anyattn; its header carries its copyright notice.
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dlpack COMPONENT cpp)
install(FILES LICENSE TYPE DOC COMPONENT cpp)
