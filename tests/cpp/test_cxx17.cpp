// The headers as C++17, against the library as C++20. testing.h needs C++20, so this does without.
#include <cmath>
#include <vector>

#include "anyattn/anyattn.h"

namespace anyattn {
namespace {

constexpr DLDevice kCpu{kDLCPU, 0};

/// `Merge::parts` is the one field whose type depends on the standard.
bool parts_merge() {
  const float values[] = {1, 5}, zero = 0;
  float result = NAN;
  std::vector<TensorView> outs;  // which moves them as it grows
  for (const float& value : values)
    outs.push_back({&value, kCpu, dtypes::kFloat32, {1, 1, 1}});  // NOLINT(*-vector-operation)
  const TensorView lse(&zero, kCpu, dtypes::kFloat32, {1, 1});
  const std::vector<Partial> parts = {{outs[0].get(), lse.get()}, {outs[1].get(), lse.get()}};
  Merge call{parts};
  const TensorView out(&result, kCpu, output_layouts(call).out);
  call.out = out.get();
  merge(call);
  return std::abs(result - 3) < 1e-5F;
}

bool too_few_strides_are_refused() {
  try {
    const TensorView view(nullptr, kCpu, dtypes::kFloat32, {2, 3}, {1});
    return false;
  } catch (const ValueError&) {
    return true;
  }
}

}  // namespace
}  // namespace anyattn

int main() try {
  return anyattn::parts_merge() && anyattn::too_few_strides_are_refused() ? 0 : 1;
} catch (...) {
  return 1;
}
