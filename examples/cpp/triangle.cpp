// AlphaFold's triangle attention, in C++17 on the CPU, checked against the plain formula.
#include <anyattn/anyattn.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kN = 24, kHeads = 4, kDim = 32;

struct Pairs {
  std::vector<float> q, k, v, out;  ///< [N, N, H, D]
  std::vector<float> bias;          ///< [H, N, N]
  std::vector<uint8_t> mask;        ///< [N, N]
};

void attend(Pairs& pairs) {
  using anyattn::TensorView, anyattn::dtypes::kBool, anyattn::dtypes::kFloat32;
  const DLDevice device{kDLCPU, 0};
  const TensorView q(pairs.q.data(), device, kFloat32, {kN, kN, kHeads, kDim});
  const TensorView k(pairs.k.data(), device, kFloat32, {kN, kN, kHeads, kDim});
  const TensorView v(pairs.v.data(), device, kFloat32, {kN, kN, kHeads, kDim});
  const TensorView out(pairs.out.data(), device, kFloat32, {kN, kN, kHeads, kDim});
  const TensorView bias(pairs.bias.data(), device, kFloat32, {1, kHeads, kN, kN});
  const TensorView mask(pairs.mask.data(), device, kBool, {kN, 1, 1, kN});

  anyattn::Forward call{q.get(), k.get(), v.get(), out.get()};
  call.options.bias = bias.get();
  call.options.mask = mask.get();
  const anyattn::Plan plan = anyattn::plan(call);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  anyattn::run(plan, call, {nullptr, workspace.data()});
}

bool matches(const Pairs& pairs, int64_t row, int64_t query, int64_t head) {
  const auto at = [&](int64_t token) { return ((row * kN + token) * kHeads + head) * kDim; };
  std::vector<double> sums(kDim);
  double total = 0;
  for (int64_t key = 0; key < kN; ++key) {
    if (pairs.mask[row * kN + key] == 0) continue;
    double score = 0;
    for (int64_t d = 0; d < kDim; ++d) score += pairs.q[at(query) + d] * pairs.k[at(key) + d];
    const double weight =
        std::exp(score / std::sqrt(kDim) + pairs.bias[(head * kN + query) * kN + key]);
    total += weight;
    for (int64_t d = 0; d < kDim; ++d) sums[d] += weight * pairs.v[at(key) + d];
  }
  bool right = true;
  for (int64_t d = 0; d < kDim; ++d)
    right = right && std::abs(pairs.out[at(query) + d] - sums[d] / total) < 2e-5;
  return right;
}

std::vector<float> random_values(size_t count) {
  static std::mt19937 random(std::random_device{}());
  std::vector<float> values(count);
  for (float& x : values) x = std::normal_distribution<float>()(random);
  return values;
}

}  // namespace

int main() try {
  constexpr size_t kSize = kN * kN * kHeads * kDim;
  Pairs pairs{random_values(kSize), random_values(kSize), random_values(kSize),
              std::vector<float>(kSize), random_values(kHeads * kN * kN)};
  for (int64_t i = 0; i < kN * kN; ++i) pairs.mask.push_back(i % 5 == 0 ? 0 : 1);
  attend(pairs);
  bool right = true;
  for (int64_t i = 0; i < kN * kN * kHeads; ++i)
    right = right && matches(pairs, i / kHeads / kN, i / kHeads % kN, i % kHeads);
  std::cout << (right ? "matches" : "differs from") << " the plain formula\n";
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
