// Either side's backward pass on a bias group.
//
// The query side sums the sequences' dS in registers, and adds that to `dbias_accum` once a block.
// On the key side the mask hides whole rows, which is left until they are stored.
#pragma once

#include "portable/shared_bias/cta.cuh"

namespace anyattn::portable {

template <class Config>
class SharedBiasBackward : public SharedBiasCta<Config> {
  using Base = SharedBiasCta<Config>;
  using Base::kSequences, Base::kMTiles, Base::kColumns, Base::p_, Base::group_;
  using typename Base::Block, typename Base::Result, typename Base::Scores;
  static constexpr bool kOfKeys = Config::kOfKeys;

 public:
  using Base::Base;

  ANYATTN_DEVICE void run() const {
    Result d_qk[kSequences] = {}, dv[kSequences] = {};  // the first is dQ or dK
    Base::for_each_block([&](const Block& block, auto read_next_bias) {
      Scores dbias = {};
#pragma unroll
      for (int m = 0; m < kSequences; ++m) {
        const uint64_t keys = kOfKeys ? 0 : group_.template keys<kColumns>(m, block.first);
        Scores scores = {}, dp = {};
        Base::score(scores, block, m, Part::kQk);
        Base::add_bias(scores, block);
        if (m == kSequences - 1) read_next_bias();
        Base::score(dp, block, m, Part::kVDo);
#pragma unroll
        for (int i = 0; i < kMTiles; ++i) {
          const auto lse_delta = lse_delta_of(block, m, i);
          attention::to_weights(scores[i], 1, lse_delta);
          attention::centre(dp[i], lse_delta);
          attention::weigh(dp[i], scores[i]);
        }
        if (!kOfKeys) Base::mask(dp, keys, 0);
        typename Base::Operand p, ds;
#pragma unroll
        for (int i = 0; i < kMTiles; ++i)
          p[i].set(scores[i]), ds[i].set(dp[i]), dbias[i].add(dp[i], 0);
        Base::sum(d_qk[m], ds, block, m, Part::kQk);
        if (kOfKeys) Base::sum(dv[m], p, block, m, Part::kVDo);
      }
      if (!kOfKeys && p_.problem.dbias.present) add_to_accum(dbias, block);
    });
    const core::Problem& problem = p_.problem;
#pragma unroll
    for (int m = 0; m < kSequences; ++m) {
      store(d_qk[m], p_.scale, m, kOfKeys ? problem.dk : problem.dq, problem.dim);
      if (kOfKeys) store(dv[m], 1, m, problem.dv, problem.value_dim);
    }
  }

 private:
  ANYATTN_DEVICE auto lse_delta_of(const Block& block, int sequence, int m_tile) const {
    if constexpr (kOfKeys) {
      return attention::ColumnLseDelta<>{block.columns[sequence].lse_delta};
    } else {
      return attention::RowLseDelta(Base::shared_.rows[sequence].lse_delta +
                                    Base::first_row(m_tile));
    }
  }

  ANYATTN_DEVICE void add_to_accum(Scores& dbias, const Block& block) const {
    using Fragment = attention::AccumFragment;
    const core::Problem& problem = p_.problem;
    const int fragments =
        (problem.keys - block.first + Fragment::kColumns - 1) / Fragment::kColumns;
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      const tile::TileCoord at = Base::rows_of(0, i);
      Fragment* row =
          attention::first_fragment(problem.dbias_accum, at.batch, at.token, group_.accum_head);
      attention::add_by_value<1>(row + block.first / Fragment::kColumns, fragments, {0, at.rows},
                                 dbias[i]);
    }
  }

  ANYATTN_DEVICE void store(Result& sums, float factor, int sequence, const core::Operand& tensor,
                            int columns) const {
    if (!tensor.present) return;
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      const tile::TileCoord at = Base::rows_of(sequence, i);
      if (at.rows <= 0) continue;
      const uint32_t seen =
          kOfKeys ? group_.template keys<tile::kWarpRows>(sequence, at.token) : ~0U;
      sums[i].transform(
          [&](float x, int half, int) { return seen >> tile::row_of(half) & 1 ? x * factor : 0; });
      attention::Rows{tensor, at}.store<typename Config::T>(sums[i], columns);
    }
  }
};

}  // namespace anyattn::portable
