find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
anyattn_find_xla_ffi(xla_dir jaxlib_version)

nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN anyattn module.cpp xla.cpp)
target_link_libraries(_core PRIVATE anyattn)
target_include_directories(_core SYSTEM PRIVATE ${dlpack_dir} ${xla_dir})
target_compile_definitions(_core PRIVATE ANYATTN_JAXLIB="${jaxlib_version}")
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

# In a wheel, the package's folder is the install prefix. In a source tree, both files may be copied
# into that folder.
set(library_folders $ORIGIN/${CMAKE_INSTALL_LIBDIR} $ORIGIN)
set_target_properties(_core PROPERTIES INSTALL_RPATH "${library_folders}" BUILD_RPATH "${library_folders}")
install(TARGETS _core LIBRARY DESTINATION . COMPONENT python)

# The XLA handler calls the GPU's runtime itself, to copy a cache.
if(cuda_archs)
  target_compile_definitions(_core PRIVATE ANYATTN_WITH_CUDA)
  target_link_libraries(_core PRIVATE anyattn_cuda_runtime)
elseif(hip_archs)
  target_link_libraries(_core PRIVATE anyattn_hip_api ${ANYATTN_HIP_LIBRARY})
endif()

# RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH, which may hold another build's libanyattn.so.
# But that path is how users choose among their ROCm installations.
if(LINUX AND NOT hip_archs)
  target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
endif()
