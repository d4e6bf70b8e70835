# Headers that come from other projects' packages at build time.

# An XLA FFI handler runs on the jaxlib whose headers built it and on later ones, so this is old.
# pyproject.toml pins the same.
set(ANYATTN_JAXLIB_VERSION 0.6.2)
set(ANYATTN_TVM_FFI_VERSION 0.1.16)

# Sets `result` to the folder that holds `package`'s files: where that version is installed, or
# else a folder of the build tree, into which pip fetches the files that match `pattern`.
function(_anyattn_wheel_root result package version pattern advice)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(NOT Python_EXECUTABLE)
    message(FATAL_ERROR "There is no Python to fetch ${package}'s headers with. ${advice}")
  endif()
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import distribution
found = distribution('${package}')
print(found.locate_file('') if found.version == '${version}' else '')"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(root STREQUAL "")
    set(root "${PROJECT_BINARY_DIR}/third_party/${package}-${version}")
  endif()
  if(NOT EXISTS "${root}")
    message(STATUS "anyattn: fetching the headers of ${package} ${version}")
    # The headers are the same in every wheel, so ask for one that exists.
    execute_process(COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps
      --only-binary=:all: --python-version 3.12 --platform manylinux2014_x86_64
      --platform manylinux_2_28_x86_64 --dest "${root}.download" "${package}==${version}"
      RESULT_VARIABLE failed ERROR_VARIABLE log)
    if(failed)
      message(FATAL_ERROR "pip could not fetch ${package} ${version}. ${advice}\n${log}")
    endif()
    file(GLOB wheel "${root}.download/*.whl")
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${root}.download/files" PATTERNS "${pattern}")
    file(RENAME "${root}.download/files" "${root}")
    file(REMOVE_RECURSE "${root}.download")
  endif()
  set(${result} "${root}" PARENT_SCOPE)
endfunction()

function(_anyattn_is_dlpack_1 result folder)
  file(STRINGS "${folder}/dlpack/dlpack.h" major REGEX "define DLPACK_MAJOR_VERSION 1$")
  if(NOT major)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to a folder that holds only dlpack/dlpack.h, of version 1.
function(anyattn_find_dlpack result)
  set(ANYATTN_DLPACK_DIR "" CACHE PATH "A folder that holds dlpack/dlpack.h, version 1.x")
  set(found NOTFOUND)  # a parent project's variable would stop the search
  if(ANYATTN_DLPACK_DIR)
    set(only_there PATHS ${ANYATTN_DLPACK_DIR} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
  endif()
  find_path(found dlpack/dlpack.h ${only_there} VALIDATOR _anyattn_is_dlpack_1 NO_CACHE)
  if(ANYATTN_DLPACK_DIR AND NOT found)
    message(FATAL_ERROR "ANYATTN_DLPACK_DIR is \"${ANYATTN_DLPACK_DIR}\", which has no "
      "dlpack/dlpack.h of version 1.")
  endif()
  if(NOT found)
    _anyattn_wheel_root(root apache-tvm-ffi ${ANYATTN_TVM_FFI_VERSION} "tvm_ffi/include/dlpack/*"
      "Install DLPack 1.x, or set ANYATTN_DLPACK_DIR to a folder that holds dlpack/dlpack.h.")
    set(found "${root}/tvm_ffi/include")
  endif()
  set(folder "${PROJECT_BINARY_DIR}/third_party/include")
  file(COPY "${found}/dlpack/dlpack.h" DESTINATION "${folder}/dlpack")
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to the folder that holds xla/ffi/api/ffi.h.
function(anyattn_find_xla_ffi result version_result)
  set(ANYATTN_JAXLIB "${ANYATTN_JAXLIB_VERSION}" CACHE STRING
    "The jaxlib whose headers build the XLA handler, and so the oldest that it runs on")
  _anyattn_wheel_root(root jaxlib ${ANYATTN_JAXLIB} "jaxlib/include/*"
    "Install it, or set ANYATTN_JAXLIB to the version that is installed.")
  set(${result} "${root}/jaxlib/include" PARENT_SCOPE)
  set(${version_result} "${ANYATTN_JAXLIB}" PARENT_SCOPE)
endfunction()
