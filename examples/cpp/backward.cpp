// The gradients of causal attention, checked against the plain formula's slope in one direction.
#include "arrays.h"

namespace example {
namespace {

double dot(const auto& a, const auto& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

bool backward(const Device& device) {
  const std::vector<int64_t> shape = {kTokens, kHeads, kDim};
  const Array q(device, shape, random_values()), k(device, shape, random_values());
  const Array v(device, shape, random_values()), dout(device, shape, random_values());
  const Array out(device, shape), lse(device, {kHeads, kTokens});
  const Array dq(device, shape), dk(device, shape), dv(device, shape);

  const anyattn::Options options{.causal = true};
  device.run(anyattn::Forward{.q = q.tensor(),
                              .k = k.tensor(),
                              .v = v.tensor(),
                              .out = out.tensor(),
                              .lse = lse.tensor(),
                              .options = options});
  device.run(anyattn::Backward{.dout = dout.tensor(),
                               .q = q.tensor(),
                               .k = k.tensor(),
                               .v = v.tensor(),
                               .out = out.tensor(),
                               .lse = lse.tensor(),
                               .dq = dq.tensor(),
                               .dk = dk.tensor(),
                               .dv = dv.tensor(),
                               .options = options});

  const std::vector<float> direction = random_values();
  const auto loss_at = [&](double step) {
    const auto moved = [&](const Array<>& input) {
      const std::vector<float> start = input.values();
      std::vector<double> values(kSize);
      for (int64_t i = 0; i < kSize; ++i) values[i] = start[i] + step * direction[i];
      return values;
    };
    return dot(plain_formula(moved(q), moved(k), moved(v)), dout.values());
  };
  double slope = 0;
  for (const Array<>* gradient : {&dq, &dk, &dv}) slope += dot(gradient->values(), direction);
  return std::abs(slope - (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5) < 1e-2;
}

}  // namespace
}  // namespace example

int main() { return example::on_each_device(example::backward); }
