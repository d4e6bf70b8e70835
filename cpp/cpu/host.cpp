#include "cpu/host.h"

#include <charconv>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

#include "core/require.h"
#include "cpu/affinity.h"

namespace anyattn::cpu {
namespace {

constexpr int kMostThreads = 4096;

core::Target best_target() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? core::kAvx512 : core::kAvx2;
  }
#endif
  return core::kBaseline;
}

std::string model_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "the CPU";
}

int thread_count() {
  const char* setting = std::getenv("ANYATTN_NUM_THREADS");
  if (setting == nullptr || *setting == '\0') return Affinity().count();
  const char* end = setting + std::string_view(setting).size();
  int count = 0;
  const bool whole = std::from_chars(setting, end, count).ptr == end;
  core::require(whole && count >= 1 && count <= kMostThreads, "ANYATTN_NUM_THREADS is \"", setting,
                "\"; it must be a number from 1 to ", kMostThreads,
                ". Unset it to use every core.");
  return count;
}

}  // namespace

core::Device host() {
  static const auto* const fixed = new core::Device{.target = best_target(), .name = model_name()};
  core::Device device = *fixed;
  device.processors = thread_count();
  return device;
}

}  // namespace anyattn::cpu
