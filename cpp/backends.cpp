#include "core/plan/backends.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/problem/require.h"
#include "core/validate/tensor.h"
#include "cpu/host.h"
#include "cpu/inference.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

#if defined(ANYATTN_WITH_CUDA) || defined(ANYATTN_WITH_HIP)
#define ANYATTN_WITH_GPU
#include "hopper/backward/kernels.h"
#include "hopper/forward/kernels.h"
#include "hopper/jvp/kernels.h"
#include "hopper/shared_bias/kernels.h"
#include "hopper/split_kv/kernels.h"
#include "hopper/top_k/kernels.h"
#include "hopper/wide/kernels.h"
#include "portable/dense/kernels.h"
#include "portable/shared_bias/kernels.h"
#include "portable/sparse/kernels.h"
#include "portable/split_kv/kernels.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "support/copy.h"
#include "support/inference.h"
#endif

namespace anyattn::core {
namespace {

// A build has the kernels of one vendor at most.
#ifdef ANYATTN_WITH_HIP
constexpr DLDeviceType kGpu = kDLROCM;
#else
[[maybe_unused]] constexpr DLDeviceType kGpu = kDLCUDA;
#endif

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string_view remedy_for(DLDevice device) {
  if (device.device_type == kDLCUDA)
    return "Rebuild anyattn with nvcc on the PATH, and ANYATTN_CUDA_ARCHS unset.";
  if (device.device_type == kDLROCM)
    return "Rebuild anyattn with ROCm installed and ANYATTN_HIP_ARCHS set, such as to gfx942.";
  return "Move them to the CPU, or to an NVIDIA or AMD GPU.";
}

Device hardware(DLDevice device) {
  if (device.device_type == kDLCPU) return cpu::host();
#ifdef ANYATTN_WITH_GPU
  if (device.device_type == kGpu) return runtime::device(device.device_id);
#endif
  fail<UnsupportedError>("the arrays are on ", DeviceName{device},
                         ", and this build has no kernel for that device. ", remedy_for(device));
}

}  // namespace

std::span<const Kernel> kernel_table() {
  // Never destroyed: another thread may be inside a call while the process exits.
  static const auto* const table = [] {
    auto* all = new std::vector<Kernel>;
    const auto add = [&](KernelList list) { all->insert(all->end(), list.begin(), list.end()); };
    [[maybe_unused]] const auto add_for = [&](Target target,
                                              std::initializer_list<KernelList> lists) {
      for (const KernelList list : lists) {
        for (const Kernel& kernel : list) all->emplace_back(kernel).target = target;
      }
    };
#ifdef ANYATTN_WITH_HOPPER
    add_for(kHopper, {portable::dense_short(),
                      hopper::split_kv_kernels(),
                      hopper::split_kv_float8(),
                      hopper::wide_forward(),
                      hopper::sparse_forward(),
                      hopper::wide_sparse_forward(),
                      portable::sparse_forward(),
                      portable::split_kv_decoding(),
                      portable::split_kv_float32(),
                      hopper::forward_float8(),
                      hopper::forward_plain(),
                      hopper::top_k_backward(),
                      hopper::wide_fused_backward(),
                      hopper::backward_fused(),
                      hopper::backward_ordered(),
                      hopper::backward_split(),
                      hopper::shared_bias_kernels(),
                      portable::shared_bias_tf32(),
                      hopper::forward_general(),
                      hopper::backward_general(),
                      hopper::wide_split_backward(),
                      hopper::jvp_kernels(),
                      portable::dense_common(),
                      portable::dense_float32(),
                      hopper::backward_sparse(),
                      portable::sparse_backward_kernels(),
                      portable::sparse_backward_float32()});
#endif
#ifdef ANYATTN_PORTABLE_LEVELS  // of NVIDIA's only the oldest, whose PTX serves every later card
    for (const int level : {ANYATTN_PORTABLE_LEVELS}) {
      add_for(kGpu == kDLROCM ? amd_target(level) : Target{Platform::kCuda, level},
              {portable::dense_short(), portable::split_kv_decoding(), portable::split_kv_prefill(),
               portable::sparse_forward(), portable::split_kv_float32(), portable::dense_plain(),
#ifdef ANYATTN_WITH_CUDA
               portable::shared_bias_kernels(), portable::shared_bias_tf32(),
#endif
               portable::dense_general(), portable::dense_common(), portable::dense_float32(),
               portable::sparse_backward_kernels(), portable::sparse_backward_float32()});
    }
#endif
#ifdef ANYATTN_WITH_AMX
    add(cpu::amx_kernels);
#endif
#ifdef ANYATTN_WITH_AVX512
    add(cpu::avx512_kernels);
#endif
#ifdef ANYATTN_WITH_AVX2
    add(cpu::avx2_kernels);
#endif
    add(cpu::baseline_kernels);
    return all;
  }();
  return *table;
}

Device find_device(DLDevice device) {
  Device found = hardware(device);
  const std::string_view check = setting("ANYATTN_CHECK"), limit = setting("ANYATTN_TARGET");
  found.checks_indices =
      found.target.platform == Platform::kCpu || (!check.empty() && check != "0");
  return limit.empty() ? found : restricted(found, typical_device(limit, "ANYATTN_TARGET"));
}

void leave_margin(Device& device, std::optional<int64_t> sm_margin) {
  constexpr int64_t kLargestCluster = 2;
  if (device.target.platform == Platform::kCpu) return;
  int64_t margin = sm_margin.value_or(0);
  if (const std::string_view text = setting("ANYATTN_SM_MARGIN"); !sm_margin && !text.empty()) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), margin);
    require(error == std::errc{} && end == text.end() && margin >= 0, "ANYATTN_SM_MARGIN is \"",
            text, "\"; it must be a number of multiprocessors.");
  }
  device.processors -=
      static_cast<int>(clamp<int64_t>(device.processors - kLargestCluster, 0, margin));
}

bool has_kernels_for(const Device& device) {
  return std::ranges::any_of(kernel_table(),
                             [&](const Kernel& kernel) { return runs_on(kernel.target, device); });
}

Device find_supported_device(DLDevice device) {
  Device found = find_device(device);
  if (!has_kernels_for(found)) refuse_device(found);
  return found;
}

const BackendOps& backend_ops([[maybe_unused]] Platform platform) {
#ifdef ANYATTN_WITH_GPU
  static constexpr BackendOps kOnGpu{support::gather_rows, support::sum_rows, runtime::zero,
                                     runtime::read,        support::append,   support::merge};
  if (platform != Platform::kCpu) return kOnGpu;
#endif
  static constexpr BackendOps kOnCpu{nullptr, cpu::copy_rows, cpu::zero,
                                     nullptr, cpu::append,    cpu::merge};
  return kOnCpu;
}

std::vector<DLDevice> present_devices() {
  std::vector<DLDevice> devices = {{kDLCPU, 0}};
#ifdef ANYATTN_WITH_GPU
  for (int index = 0; index < runtime::device_count(); ++index) devices.push_back({kGpu, index});
#endif
  return devices;
}

}  // namespace anyattn::core
