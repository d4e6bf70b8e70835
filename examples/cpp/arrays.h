// What the examples share: arrays on the CPU or on a GPU, and the plain formula to check against.
#pragma once

#include <anyattn/anyattn.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <exception>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

namespace example {

/// The CPU, or the current GPU with a stream of its own. anyattn allocates no GPU memory.
class Device {
 public:
  explicit Device(DLDevice device) : device_(device) {
#ifdef WITH_CUDA
    if (!is_gpu()) return;
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream));
    stream_.reset(stream, cudaStreamDestroy);
#endif
  }

  [[nodiscard]] DLDevice id() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_.get(); }

  // NOLINTBEGIN(readability-convert-member-functions-to-static): not with CUDA
  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const {
#ifdef WITH_CUDA
    if (void* memory = nullptr; is_gpu()) {
      check(cudaMalloc(&memory, bytes));
      return {memory, cudaFree};
    }
#endif
    return {operator new(bytes), [](void* memory) { operator delete(memory); }};
  }

  /// To or from the host. It waits for the stream.
  void copy(void* to, const void* from, size_t bytes) const {
#ifdef WITH_CUDA
    if (auto* on = static_cast<cudaStream_t>(stream()); is_gpu()) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on));
      return check(cudaStreamSynchronize(on));
    }
#endif
    std::memcpy(to, from, bytes);
  }
  // NOLINTEND(readability-convert-member-functions-to-static)

  /// Plans a Forward or a Backward call, and runs it. A real program would keep the workspace.
  void run(const auto& call) const {
    const anyattn::Plan plan = anyattn::plan(call);
    const std::shared_ptr<void> workspace = allocate(plan.workspace_bytes());
    anyattn::run(plan, call, {.stream = stream(), .workspace = workspace.get()});
  }  // cudaFree waits for the kernels

 private:
#ifdef WITH_CUDA
  [[nodiscard]] bool is_gpu() const { return device_.device_type == kDLCUDA; }
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
#endif

  DLDevice device_;
  std::shared_ptr<void> stream_;
};

/// A row-major array of float or int32_t.
template <class T = float>
class Array {
 public:
  /// With no values, it is zeros.
  Array(const Device& device, std::vector<int64_t> shape, std::vector<T> values = {})
      : device_(device),
        shape_(std::move(shape)),
        size_(std::reduce(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies{})),
        memory_(device.allocate(size_ * sizeof(T))),
        tensor_{.data = memory_.get(),
                .device = device.id(),
                .ndim = static_cast<int>(shape_.size()),
                .dtype = {std::is_integral_v<T> ? kDLInt : kDLFloat, 32, 1},
                .shape = shape_.data(),
                .strides = nullptr,
                .byte_offset = 0} {
    values.resize(size_);
    device.copy(memory_.get(), values.data(), size_ * sizeof(T));
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  [[nodiscard]] const DLTensor* tensor() const { return &tensor_; }

  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> all(size_);
    device_.copy(all.data(), memory_.get(), size_ * sizeof(T));
    return all;
  }

 private:
  const Device& device_;
  std::vector<int64_t> shape_;
  size_t size_;
  std::shared_ptr<void> memory_;
  DLTensor tensor_;
};

inline constexpr int64_t kTokens = 100, kHeads = 4, kDim = 48, kSize = kTokens * kHeads * kDim;

inline std::vector<float> random_values() {
  static std::mt19937 random(std::random_device{}());
  std::vector<float> values(kSize);
  for (float& x : values) x = std::normal_distribution<float>()(random);
  return values;
}

/// Causal attention over [kTokens, kHeads, kDim].
inline std::vector<double> plain_formula(const auto& q, const auto& k, const auto& v) {
  std::vector<double> out(kSize);
  for (int64_t row = 0; row < kSize; row += kDim) {
    double total = 0;
    for (int64_t key = row; key >= 0; key -= kHeads * kDim) {
      double score = 0;
      for (int64_t d = 0; d < kDim; ++d) score += static_cast<double>(q[row + d]) * k[key + d];
      const double weight = std::exp(score / std::sqrt(kDim));
      total += weight;
      for (int64_t d = 0; d < kDim; ++d) out[row + d] += weight * v[key + d];
    }
    for (int64_t d = 0; d < kDim; ++d) out[row + d] /= total;
  }
  return out;
}

/// Whether `found` is the end of `wanted`.
inline bool matches(const std::vector<float>& found, const std::vector<double>& wanted) {
  return std::equal(found.rbegin(), found.rend(), wanted.rbegin(),
                    [](float x, double y) { return std::abs(x - y) < 2e-5; });
}

/// Runs an example on the CPU, and on the first GPU if there is one. Returns main's status.
inline int on_each_device(bool (*is_right)(const Device&)) noexcept try {
#ifdef WITH_CUDA
  constexpr bool kWithCuda = true;
#else
  constexpr bool kWithCuda = false;
#endif
  int status = 0;
  for (const anyattn::DeviceInfo& info : anyattn::devices()) {
    const auto [type, index] = info.device;
    const bool is_first_gpu = kWithCuda && type == kDLCUDA && index == 0 && info.supported;
    if (type != kDLCPU && !is_first_gpu) continue;
    const bool right = is_right(Device(info.device));
    std::cout << info.name << (right ? ": matches" : ": differs from") << " the plain formula\n";
    if (!right) status = 1;
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

}  // namespace example
