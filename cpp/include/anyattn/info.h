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
  std::string cuda_compiler{};         ///< Empty in a CPU-only build
  std::vector<std::string> targets{};  ///< Those that have kernels, such as "avx2" and "sm90a"
  std::string file{};                  ///< The binary that holds this code
};

ANYATTN_API BuildInfo build_info();

struct DeviceInfo {
  DLDevice device{kDLCPU, 0};
  std::string name{};
  std::string target{};    ///< Such as "avx512" or "sm90"
  int processors = 0;      ///< The CPU's threads, or a GPU's multiprocessors
  bool supported = false;  ///< Whether this build has kernels for it
};

/// The CPU, then every GPU that this build can see.
ANYATTN_API std::vector<DeviceInfo> devices();

}  // namespace anyattn
