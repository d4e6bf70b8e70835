#include "core/plan/features.h"

namespace anyattn::core {
namespace {

/// The only map from options to features. Calls visit(feature, name, whether the call has it).
template <class Visit>
void for_each_feature(const Problem& p, Visit visit) {
  visit(kCausal, "causal", p.window.right == 0);
  visit(kWindow, "window", p.window.left != WindowBounds::kUnlimited || p.window.right > 0);
  visit(kQOffset, "q_offset", p.has_q_offset || p.q_offsets.present);
  visit(kQLengths, "q_lengths", p.q_lengths.present);
  visit(kKvLengths, "kv_lengths", p.kv_lengths.present);
  visit(kKvStarts, "kv_starts", p.kv_starts.present);
  visit(kVarlenQ, "cu_seqlens_q", p.cu_seqlens_q.present);
  visit(kVarlenK, "cu_seqlens_k", p.cu_seqlens_k.present);
  visit(kPaged, "page_table", p.page_table.present);
  visit(kChunk, "chunk", p.chunk != 0);
  visit(kKeyRange, "key_range", p.has_key_range());
  visit(kMask, "mask", p.mask.present);
  visit(kBias, "bias", p.bias.present);
  visit(kSoftcap, "softcap", p.softcap != 0);
  visit(kAlibi, "alibi_slopes", p.alibi_slopes.present);
  visit(kSinks, "sinks", p.sinks.present);
  visit(kDropout, "dropout", p.dropout.rate != 0);
  visit(kFloat8Q, "float8 q", p.q.dtype == DType::kFloat8);
  visit(kFloat8Kv, "float8 k and v", p.k.dtype == DType::kFloat8);
  visit(kDescales, "descales", p.has_descales());
  visit(kDeterministic, "deterministic", p.deterministic);
  visit(kNumSplits, "num_splits", p.num_splits != 0);
  visit(kBatchInvariant, "batch_invariant", p.batch_invariant);
  visit(kDraftMask, "draft_mask", p.draft_mask.present);
  visit(kIndices, "indices", p.indices.present);
  visit(kReturnMax, "return_max", p.row_max.present);
}

}  // namespace

Features features_of(const Problem& p) {
  Features features = 0;
  for_each_feature(p, [&](Features feature, const char*, bool has) {
    if (has) features |= feature;
  });
  return features;
}

std::string names_of(Features features) {
  std::string names;
  for_each_feature(Problem{}, [&](Features feature, const char* name, bool) {
    if ((features & feature) != 0) names.append(names.empty() ? "" : ", ").append(name);
  });
  return names;
}

}  // namespace anyattn::core
