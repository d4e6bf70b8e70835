// What was built, and what it can run on.
#pragma once

#include <dlpack/dlpack.h>

#include <string>
#include <vector>

#include "anyattn/export.h"

namespace anyattn {

struct BuildInfo {
  std::string version{};
  std::string commit{};
  std::string compiler{};
  std::string cuda_compiler{};         ///< Empty unless NVIDIA's kernels were built
  std::vector<std::string> targets{};  ///< Those that have kernels, such as "avx2" and "sm90a"
  std::string file{};                  ///< The binary that holds this code
  std::string hip_compiler{};          ///< Empty unless AMD's kernels were built
};

ANYATTN_API BuildInfo build_info();

struct DeviceInfo {
  DLDevice device{kDLCPU, 0};
  std::string name{};
  std::string target{};    ///< Such as "avx512", "sm90" or "gfx942"
  int processors = 0;      ///< The CPU's threads, or a GPU's multiprocessors
  bool supported = false;  ///< Whether this build has kernels for it
};

/// The CPU, then every GPU that this build can see.
ANYATTN_API std::vector<DeviceInfo> devices();

}  // namespace anyattn
