// Either side's backward pass on a bias group.
//
// The query side sums the sequences' dS in registers, and adds that to `dbias_accum` once a block.
// On the key side the mask hides whole rows, which is left until they are stored.
#pragma once

#include <cstddef>
#include <type_traits>

#include "hopper/addition.cuh"
#include "hopper/shared_bias/block.cuh"

namespace anyattn::hopper {

template <class Config>
class SharedBiasBackward {
  using Block = SharedBiasBlock<Config>;
  using BiasGroup = typename Config::BiasGroup;
  using Scores = tile::Accumulator<Config::kColumns>;
  using Operand = tile::Fragment<typename Config::T, Config::kColumns>;
  static constexpr bool kOfKeys = Config::kOfKeys;
  static constexpr int kSequences = Config::kSequences;

 public:
  struct Sequence {
    tile::Accumulator<Config::kDim> d_qk{};  // dQ or dK
    std::conditional_t<kOfKeys, tile::Accumulator<Config::kValueDim>, std::byte> dv{};

    ANYATTN_DEVICE void pin() {
      tile::pin(d_qk);
      if constexpr (kOfKeys) tile::pin(dv);
    }
  };

  ANYATTN_DEVICE static void attend(const Block& block, const BiasGroup& bias_group,
                                    Sequence (&sequences)[kSequences]) {
    Scores scores, dp, bias, dbias;
    Operand p, ds;
#pragma unroll
    for (int m = 0; m < kSequences; ++m) {
      tile::start_times_transposed(scores, block.rows(m).qk, block.columns(m).qk);
      tile::start_times_transposed(dp, block.rows(m).v_do, block.columns(m).v_do);
      if (m == 0) block.read_bias(bias);
      const auto lse_delta = lse_delta_of(block, m);
      tile::finish(dp), tile::pin(scores);
      if (m == 0) block.release_earlier();

      const float scale = block.p.scale_log2;
      scores.transform([&](float x, int half, int n) { return fmaf(x, scale, bias.at(half, n)); });
      attention::to_weights(scores, 1, lse_delta);
      attention::centre(dp, lse_delta);
      attention::weigh(dp, scores);
      if constexpr (kOfKeys) {
        p.set(scores);
      } else {
        if (block.is_masked(m)) block.mask(m).apply(dp, 0);
        if (m == 0) dbias = dp;
        if (m > 0 && block.p.problem.dbias.present)
          dbias.transform([&](float sum, int half, int n) { return sum + dp.at(half, n); });
      }
      ds.set(dp);
      tile::start_add_times(sequences[m].d_qk, ds, block.columns(m).qk);
      if constexpr (kOfKeys) tile::start_add_times(sequences[m].dv, p, block.columns(m).v_do);
      if (m == 0) block.release_bias();
    }
    if constexpr (!kOfKeys) add_to_accum(dbias, block, bias_group);
  }

  ANYATTN_DEVICE static void store(const WarpContext<Config>& context, const BiasGroup& bias_group,
                                   Sequence (&sequences)[kSequences]) {
    // The next bias group of an ordered run adds to the same sums.
    if (!kOfKeys && context.p.problem.deterministic) ptx::complete_tma_stores();
    store_each(sequences, bias_group.size,
               [&](Sequence& sequence, int m) { store(context, bias_group, sequence, m); });
  }

 private:
  ANYATTN_DEVICE static void store(const WarpContext<Config>& context, const BiasGroup& bias_group,
                                   Sequence& sequence, int index) {
    const core::Problem& problem = context.p.problem;
    const tile::TileCoord at = context.rows_of(bias_group, index);
    const uint32_t seen = kOfKeys ? bias_group.template keys<tile::kWarpRows>(index, at.token) : 0;
    const auto put = [&](auto& values, float factor, const auto& epilogue,
                         const core::Operand& tensor, int columns) {
      if (!tensor.present) return;
      values.transform([&](float x, int half, int) {
        return !kOfKeys || seen >> tile::row_of(half) & 1 ? x * factor : 0;
      });
      epilogue.template store<core::Pass::kBackward>(values, tensor, columns, at,
                                                     context.own().output);
    };
    put(sequence.d_qk, context.p.scale, context.p.d_qk, kOfKeys ? problem.dk : problem.dq,
        problem.dim);
    if constexpr (kOfKeys) put(sequence.dv, 1, context.p.values, problem.dv, problem.value_dim);
  }

  ANYATTN_DEVICE static auto lse_delta_of(const Block& block, int m) {
    if constexpr (kOfKeys) {
      return attention::ColumnLseDelta<>{block.shared.column_lse_delta(block.column_slot, m).items};
    } else {
      return attention::RowLseDelta(
          block.shared.row_lse_delta(block.row_slot, m, block.group()).items +
          block.warp % tile::kGroupWarps * tile::kWarpRows);
    }
  }

  ANYATTN_DEVICE static void add_to_accum(const Scores& dbias, const Block& block,
                                          const BiasGroup& bias_group) {
    using Fragment = attention::AccumFragment;
    const core::Problem& problem = block.p.problem;
    if (!problem.dbias.present) return;
    const tile::TileCoord at = block.rows_of(bias_group, 0);
    const uint32_t first_key = block.label().first_column;
    const int fragments = (problem.keys - first_key + Fragment::kColumns - 1) / Fragment::kColumns;
    const AccumAddition<Config::kStagedFragments> addition(
        attention::first_fragment(problem.dbias_accum, at.batch, at.token, bias_group.accum_head) +
            first_key / Fragment::kColumns,
        ptx::uniform(at.rows > 0 ? fragments : 0), block.own().dbias);
    addition.add(dbias);
    addition.send();
  }
};

}  // namespace anyattn::hopper
