// float8's descales, which belong to a key head of a sequence. Only the forward pass has them.
#pragma once

#include "attention/policy.cuh"
#include "attention/softmax.cuh"

namespace anyattn::attention {

/// What the scores, and the result, must be multiplied by.
struct Descales {
  float scores, values;

  ANYATTN_DEVICE static Descales of(const core::Problem& p, core::Batch batch, int kv_head) {
    const auto in = [&](const core::Operand& tensor) {
      return tensor.present ? real_of(tensor, p.sinks_for(batch), kv_head) : 1;
    };
    return {in(p.q_descales) * in(p.k_descales), in(p.v_descales) * narrowed(p.v_descale)};
  }
};

/// A policy that also has descales. With plain scores they join the softmax's scale, at no cost.
/// Otherwise they take a pass of their own, before the other terms.
template <class Base>
class Descaled : public Base {
 public:
  struct Work : Base::Work {
    Descales descales;
    Scale scale;
  };

  ANYATTN_DEVICE static void complete(Work& work, const core::Problem& p) {
    work.descales = {1, 1};
    if (p.has_descales() && !work.columns.empty())
      work.descales = Descales::of(p, work.batch(), work.column_heads.begin);
    if (!Base::kGeneral) work.scale = Scale::of(p.scale * work.descales.scores);
    Base::complete(work, p);
  }

  template <class... Rest>
  ANYATTN_DEVICE Descaled(const core::Problem& p, const typename Base::Params& params,
                          const Work& work, Rest&&... rest)
      : Base(p, params, work, rest...), p_(p), work_(work) {}

  ANYATTN_DEVICE static Scale scale_of(const Work& work, Scale calls) {
    return Base::kGeneral ? calls : work.scale;
  }
  ANYATTN_DEVICE static float gain_of(const Work& work, const typename Base::Params& params) {
    return params.gain * work.descales.values;
  }

  ANYATTN_DEVICE void add_terms(auto& scores) {
    if (Base::kGeneral && (p_.q_descales.present || p_.k_descales.present))
      scores.scale(work_.descales.scores);
    Base::add_terms(scores);
  }

 private:
  const core::Problem& p_;
  const Work& work_;
};

/// The plain policy has none, unless its kernel is made for float8.
template <class Policy, bool kFloat8 = false>
using WithDescales = std::conditional_t<Policy::kGeneral || kFloat8, Descaled<Policy>, Policy>;

}  // namespace anyattn::attention
