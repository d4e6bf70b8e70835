find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
anyattn_find_xla_ffi(xla_dir jaxlib_version)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN anyattn module.cpp xla.cpp)
target_link_libraries(_core PRIVATE anyattn_objects)
target_include_directories(_core PRIVATE ../cpp/include)
target_include_directories(_core SYSTEM PRIVATE ${dlpack_dir} ${xla_dir})
target_compile_definitions(_core PRIVATE ANYATTN_JAXLIB="${jaxlib_version}")
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
install(TARGETS _core LIBRARY DESTINATION anyattn COMPONENT python)
if(cuda_archs)
  target_compile_definitions(_core PRIVATE ANYATTN_WITH_CUDA)
elseif(hip_archs)
  target_link_libraries(_core PRIVATE anyattn_hip_api)
endif()
