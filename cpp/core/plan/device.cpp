#include "core/plan/device.h"

#include <algorithm>
#include <array>
#include <ios>

#include "core/problem/require.h"

namespace anyattn::core {
namespace {

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB;

struct Model {
  Target target;
  std::string_view name;
  int processors;
  int64_t shared_bytes;
  int64_t cache_bytes;
  std::string_view suffix{};

  [[nodiscard]] std::string key() const { return name_of(target) + std::string(suffix); }
};

constexpr std::array kModels = {
    Model{kBaseline, "a CPU", 1, 0, 0},
    Model{kAvx2, "a CPU with AVX2", 1, 0, 0},
    Model{kAvx512, "a CPU with AVX-512", 1, 0, 0},
    Model{kAmx, "a CPU with AMX", 1, 0, 0},
    Model{kAmpere, "an A100", 108, 163 * kKiB, 40 * kMiB},
    Model{kAmpere, "an A100 held to 64 KiB", 108, 64 * kKiB, 40 * kMiB, "-64k"},
    Model{{Platform::kCuda, 86}, "an RTX 3090", 82, 99 * kKiB, 6 * kMiB},
    Model{{Platform::kCuda, 87}, "a Jetson AGX Orin", 16, 163 * kKiB, 4 * kMiB},
    Model{{Platform::kCuda, 89}, "an RTX 4090", 128, 99 * kKiB, 72 * kMiB},
    Model{{Platform::kCuda, 90}, "an H100", 132, kHopperSharedBytes, 50 * kMiB},
    Model{{Platform::kCuda, 100}, "a B200", 148, 227 * kKiB, 126 * kMiB},
    Model{{Platform::kCuda, 103}, "a B300", 148, 227 * kKiB, 126 * kMiB},
    Model{{Platform::kCuda, 110}, "a Jetson AGX Thor", 20, 227 * kKiB, 32 * kMiB},
    Model{{Platform::kCuda, 120}, "an RTX 5090", 170, 99 * kKiB, 96 * kMiB},
    Model{{Platform::kCuda, 121}, "a DGX Spark", 48, 99 * kKiB, 24 * kMiB},
    Model{kGfx90a, "half of an MI250X", 110, 64 * kKiB, 8 * kMiB},
    Model{kGfx942, "an MI300X", 304, 64 * kKiB, 4 * kMiB},
    Model{amd_target(0x950), "an MI355X", 256, 160 * kKiB, 4 * kMiB},
};

}  // namespace

std::string name_of(Target target) {
  if (target.platform == Platform::kCuda) return "sm" + std::to_string(target.level);
  if (target.platform == Platform::kRocm) return join("gfx", std::hex, target.level);
  if (target == kBaseline) return "baseline";
  if (target == kAmx) return "amx";
  return target == kAvx2 ? "avx2" : "avx512";
}

std::string code_name_of(Target target) { return name_of(target) + (target == kHopper ? "a" : ""); }

bool runs_on(Target code, const Device& device) {
  if (code.platform != device.target.platform) return false;
  const int real = std::max(device.target.level, device.true_level);
  return code.exclusive ? code.level == device.target.level && code.level == real
                        : code.level <= real;
}

void refuse_device(const Device& device) {
  const std::string lack =
      join("this build has no kernel for ", device.name, " (", name_of(device.target), "). ");
  if (device.target.platform == Platform::kCpu)
    fail<UnsupportedError>(lack, "Build anyattn on an x86-64 machine.");
  if (device.target == kGfx90a || device.target == kGfx942) {
    fail<UnsupportedError>(lack, "Rebuild anyattn with ROCm installed and ANYATTN_HIP_ARCHS=",
                           name_of(device.target), ".");
  }
  if (device.target.platform == Platform::kRocm)
    fail<UnsupportedError>(
        lack, "The AMD kernels are for gfx90a (MI200), gfx942 (MI300) and gfx950 (MI350).");
  if (device.target.level < kAmpere.level)
    fail<UnsupportedError>(lack, "The GPU kernels need Ampere (sm80) or later.");
  // A GPU that plans as an older one needs the portable kernels, compiled for itself.
  fail<UnsupportedError>(lack, "Rebuild anyattn with nvcc on the PATH and ANYATTN_CUDA_ARCHS=",
                         std::max(device.target.level, device.true_level),
                         runs_on(kHopper, device) ? "a" : "",
                         ", or with that added to the list that it has.");
}

Device typical_device(std::string_view target, std::string_view source) {
  const std::string name = target == code_name_of(kHopper) ? name_of(kHopper) : std::string(target);
  for (const Model& model : kModels) {
    if (name != model.key()) continue;
    return {.target = model.target,
            .name = std::string(model.name),
            .processors = model.processors,
            .shared_bytes = model.shared_bytes,
            .cache_bytes = model.cache_bytes};
  }
  std::string known;
  for (const Model& model : kModels) known += (known.empty() ? "" : ", ") + model.key();
  fail(source, " is \"", target, "\"; it must be one of ", known, ".");
}

Device restricted(Device device, const Device& limit) {
  if (device.target.platform == Platform::kRocm) return device;  // each has only its own code
  const bool holds_back =
      limit.target.level < device.target.level ||
      (limit.target.level == device.target.level && limit.shared_bytes < device.shared_bytes);
  if (device.target.platform != limit.target.platform || !holds_back) return device;
  if (device.target.platform != Platform::kCpu) device.true_level = device.target.level;
  device.target = limit.target;
  device.name += " under ANYATTN_TARGET";
  device.shared_bytes = std::min(device.shared_bytes, limit.shared_bytes);
  return device;
}

}  // namespace anyattn::core
