# Which AMD architectures to build for. A build has NVIDIA's kernels or AMD's, never both.

set(ANYATTN_HIP_ARCHS "" CACHE STRING
  "AMD architectures, such as gfx942;gfx90a, or none. Empty: the environment variable, else the GPUs present")
set(ANYATTN_KNOWN_HIP_ARCHS gfx90a gfx942 gfx950)

function(_anyattn_present_hip_archs result)
  set(${result} "" PARENT_SCOPE)
  set(lister NOTFOUND)
  find_program(lister rocm_agent_enumerator HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin
    NO_CACHE)
  if(lister)
    execute_process(COMMAND ${lister} OUTPUT_VARIABLE listing ERROR_QUIET)
    list(JOIN ANYATTN_KNOWN_HIP_ARCHS | known)
    string(REGEX MATCHALL "${known}" archs "${listing}")
    set(${result} "${archs}" PARENT_SCOPE)
    string(REGEX MATCHALL "gfx[1-9][0-9a-f]+" others "${listing}")  # gfx000 is the CPU
    list(REMOVE_DUPLICATES others)
    if(others AND NOT archs)
      message(WARNING "anyattn has no kernels for ${others}, so this build will not run on that AMD "
        "GPU. It has kernels for gfx950 (MI350), gfx942 (MI300) and gfx90a (MI200). Set "
        "ANYATTN_HIP_ARCHS to those, or to none, to silence this.")
    endif()
  endif()
endfunction()

# CMake itself looks only at HIPCXX and along PATH, where it may find another Clang.
function(anyattn_find_hip_compiler)
  if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
    set(found NOTFOUND)
    find_program(found clang++ PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES llvm/bin
      NO_DEFAULT_PATH NO_CACHE)
    if(found)
      set(CMAKE_HIP_COMPILER ${found} PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Sets `result` to the architectures and says why, or to nothing for any other build.
function(anyattn_choose_hip_archs result)
  foreach(kind CUDA HIP)
    set(${kind} "${ANYATTN_${kind}_ARCHS}")
    if("${${kind}}" STREQUAL "")
      set(${kind} "$ENV{ANYATTN_${kind}_ARCHS}")
    endif()
  endforeach()
  string(REGEX MATCHALL "[^;, ]+" archs "${HIP}")
  set(reason "ANYATTN_HIP_ARCHS")
  if(archs STREQUAL "none")
    set(archs "")
  elseif(archs STREQUAL "" AND CUDA STREQUAL "")
    _anyattn_present_hip_archs(archs)
    set(reason "the GPUs present")
  endif()

  foreach(arch IN LISTS archs)
    if(NOT arch IN_LIST ANYATTN_KNOWN_HIP_ARCHS)
      message(FATAL_ERROR "ANYATTN_HIP_ARCHS has \"${arch}\"; write a list of gfx950 (MI350), "
        "gfx942 (MI300) and gfx90a (MI200), or none.")
    elseif(NOT CUDA MATCHES "^(none)?$")
      message(FATAL_ERROR "ANYATTN_HIP_ARCHS is \"${HIP}\" and ANYATTN_CUDA_ARCHS is \"${CUDA}\", "
        "but a build serves one vendor. Unset one of them.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES archs)
  if(archs)
    message(STATUS "anyattn: HIP architectures ${archs} (${reason})")
  endif()
  set(${result} "${archs}" PARENT_SCOPE)
endfunction()
