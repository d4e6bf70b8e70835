// Causal attention on the CPU, checked against the plain formula.
#include <anyattn/anyattn.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kTokens = 200, kHeads = 4, kDim = 48;

/// A row-major [tokens, heads, dim] array.
struct Array {
  std::vector<float> values = std::vector<float>(kTokens * kHeads * kDim);
  std::array<int64_t, 3> shape = {kTokens, kHeads, kDim};

  DLTensor tensor() {
    return {.data = values.data(),
            .device = {kDLCPU, 0},
            .ndim = 3,
            .dtype = {kDLFloat, 32, 1},
            .shape = shape.data(),
            .strides = nullptr,
            .byte_offset = 0};
  }
  [[nodiscard]] double at(int64_t token, int64_t head, int64_t column) const {
    return values[(token * kHeads + head) * kDim + column];
  }
};

/// Column 0 of one query's output.
double plain_formula(const Array& q, const Array& k, const Array& v, int64_t query, int64_t head) {
  double total = 0, weighted = 0;
  for (int64_t key = 0; key <= query; ++key) {
    double score = 0;
    for (int64_t d = 0; d < kDim; ++d) score += q.at(query, head, d) * k.at(key, head, d);
    const double weight = std::exp(score / std::sqrt(kDim));
    total += weight;
    weighted += weight * v.at(key, head, 0);
  }
  return weighted / total;
}

}  // namespace

int main() try {
  Array q, k, v, out;
  std::mt19937 random(std::random_device{}());
  std::normal_distribution<float> normal;
  for (Array* input : {&q, &k, &v}) {
    for (float& x : input->values) x = normal(random);
  }

  const DLTensor q_tensor = q.tensor(), k_tensor = k.tensor(), v_tensor = v.tensor();
  const DLTensor out_tensor = out.tensor();
  const anyattn::Forward call{.q = &q_tensor,
                              .k = &k_tensor,
                              .v = &v_tensor,
                              .out = &out_tensor,
                              .options = {.causal = true}};
  const anyattn::Plan plan = anyattn::plan(call);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  anyattn::run(plan, call, {.workspace = workspace.data()});

  int wrong = 0;
  for (int64_t query = 0; query < kTokens; ++query) {
    for (int64_t head = 0; head < kHeads; ++head) {
      const double error = std::abs(out.at(query, head, 0) - plain_formula(q, k, v, query, head));
      wrong += error < 1e-5 ? 0 : 1;
    }
  }
  std::cout << plan.to_string() << '\n' << wrong << " rows differ from the plain formula\n";
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
