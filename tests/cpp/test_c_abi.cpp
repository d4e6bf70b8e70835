// The C API's binary interface, as released. It passes by compiling. Add to it, but change no line.
#include <dlpack/dlpack.h>

#include <cstddef>
#include <type_traits>

// A field added in padding would read what an older caller never set.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "anyattn/c_api.h"
#pragma GCC diagnostic pop

namespace {

using In = const DLTensor*;
using Text = const char*;

/// Pins a field's name, type and place, which counts 8 bytes at a time.
#define FIELD(word, Type, name) \
  static_assert(offsetof(S, name) == size_t{8} * (word) && std::is_same_v<decltype(S::name), Type>)

// clang-format off
namespace optional_int {
using S = AnyattnOptionalInt;
FIELD(0, int64_t, is_set); FIELD(1, int64_t, value);
}

namespace optional_double {
using S = AnyattnOptionalDouble;
FIELD(0, int64_t, is_set); FIELD(1, double, value);
}

namespace context {
using S = AnyattnContext;
FIELD(0, size_t, struct_size); FIELD(1, void*, stream); FIELD(2, void*, workspace);
FIELD(3, size_t, workspace_bytes); FIELD(4, int64_t, threads); FIELD(5, int32_t (*)(void*), cancel);
FIELD(6, void*, cancel_data);
}

namespace options {
using S = AnyattnOptions;
FIELD(0, size_t, struct_size); FIELD(1, AnyattnOptionalDouble, scale); FIELD(3, int64_t, causal);
FIELD(4, AnyattnOptionalInt, q_offset); FIELD(6, In, q_offset_tensor);
FIELD(7, AnyattnOptionalInt, window_left); FIELD(9, AnyattnOptionalInt, window_right);
FIELD(11, In, q_lengths); FIELD(12, In, kv_lengths); FIELD(13, In, kv_starts);
FIELD(14, In, cu_seqlens_q); FIELD(15, In, cu_seqlens_k); FIELD(16, int64_t, max_seqlen_q);
FIELD(17, int64_t, max_seqlen_k); FIELD(18, int64_t, deterministic); FIELD(19, int64_t, chunk);
FIELD(20, In, key_range_start); FIELD(21, In, key_range_end); FIELD(22, In, bias);
FIELD(23, In, mask); FIELD(24, double, softcap); FIELD(25, In, alibi_slopes); FIELD(26, In, sinks);
FIELD(27, double, dropout); FIELD(28, AnyattnOptionalInt, seed); FIELD(30, In, seed_tensor);
FIELD(31, int64_t[4], dropout_offset); FIELD(35, In, dropout_offset_tensor);
FIELD(36, int64_t, precision); FIELD(37, In, page_table); FIELD(38, int64_t, num_splits);
FIELD(39, double, q_descale); FIELD(40, In, q_descale_tensor); FIELD(41, double, k_descale);
FIELD(42, In, k_descale_tensor); FIELD(43, double, v_descale); FIELD(44, In, v_descale_tensor);
FIELD(45, int64_t, batch_invariant); FIELD(46, In, draft_mask); FIELD(47, int64_t, v_dim);
FIELD(48, In, indices); FIELD(49, int64_t, block_size_queries); FIELD(50, int64_t, block_size_keys);
FIELD(51, AnyattnOptionalInt, sm_margin);
}

namespace forward {
using S = AnyattnForward;
FIELD(0, size_t, struct_size); FIELD(1, In, q); FIELD(2, In, k); FIELD(3, In, v); FIELD(4, In, out);
FIELD(5, In, lse); FIELD(6, In, max); FIELD(7, const AnyattnOptions*, options);
}

namespace backward {
using S = AnyattnBackward;
FIELD(0, size_t, struct_size); FIELD(1, In, dout); FIELD(2, In, q); FIELD(3, In, k);
FIELD(4, In, v); FIELD(5, In, out); FIELD(6, In, lse); FIELD(7, In, dlse); FIELD(8, In, dq);
FIELD(9, In, dk); FIELD(10, In, dv); FIELD(11, In, dbias); FIELD(12, In, dsinks);
FIELD(13, const AnyattnOptions*, options);
}

namespace jvp {
using S = AnyattnJvp;
FIELD(0, size_t, struct_size); FIELD(1, In, q); FIELD(2, In, k); FIELD(3, In, v); FIELD(4, In, out);
FIELD(5, In, lse); FIELD(6, In, tq); FIELD(7, In, tk); FIELD(8, In, tv); FIELD(9, In, tout);
FIELD(10, In, tlse); FIELD(11, const AnyattnOptions*, options);
}

namespace plan_info {
using S = AnyattnPlanInfo;
FIELD(0, size_t, struct_size); FIELD(1, Text, kernel); FIELD(2, Text, target);
FIELD(3, int64_t, tile_queries); FIELD(4, int64_t, tile_keys); FIELD(5, size_t, shared_bytes);
FIELD(6, size_t, workspace_bytes); FIELD(7, const Text*, copies); FIELD(8, size_t, copy_count);
FIELD(9, int64_t, launches); FIELD(10, Text, text);
}

namespace append {
using S = AnyattnAppend;
FIELD(0, size_t, struct_size); FIELD(1, In, k_cache); FIELD(2, In, v_cache); FIELD(3, In, k);
FIELD(4, In, v); FIELD(5, In, starts); FIELD(6, In, slots); FIELD(7, In, page_table);
FIELD(8, In, cu_seqlens); FIELD(9, In, rotary_cos); FIELD(10, In, rotary_sin);
FIELD(11, int64_t, rotary_interleaved); FIELD(12, double, k_descale);
FIELD(13, In, k_descale_tensor); FIELD(14, double, v_descale); FIELD(15, In, v_descale_tensor);
}

namespace partial {
using S = AnyattnPartial;
FIELD(0, size_t, struct_size); FIELD(1, In, out); FIELD(2, In, lse); FIELD(3, int64_t, stacked);
}

namespace merge {
using S = AnyattnMerge;
FIELD(0, size_t, struct_size); FIELD(1, const AnyattnPartial*, parts); FIELD(2, size_t, part_count);
FIELD(3, In, out); FIELD(4, In, lse);
}

namespace build_info {
using S = AnyattnBuildInfo;
FIELD(0, size_t, struct_size); FIELD(1, Text, version); FIELD(2, Text, commit);
FIELD(3, Text, compiler); FIELD(4, Text, cuda_compiler); FIELD(5, Text, hip_compiler);
FIELD(6, const Text*, targets); FIELD(7, size_t, target_count); FIELD(8, Text, file);
}

namespace device_info {
using S = AnyattnDeviceInfo;
FIELD(0, size_t, struct_size); FIELD(1, DLDevice, device); FIELD(2, char[256], name);
FIELD(34, char[32], target); FIELD(38, int64_t, processors); FIELD(39, int64_t, supported);
}
// clang-format on

static_assert(sizeof(AnyattnOptionalInt) == 16 && sizeof(AnyattnOptionalDouble) == 16);
static_assert(sizeof(AnyattnLayout) == 1040 && offsetof(AnyattnLayout, ndim) == 4 &&
              offsetof(AnyattnLayout, bytes) == 8 && offsetof(AnyattnLayout, shape) == 16 &&
              offsetof(AnyattnLayout, strides) == 528);

static_assert(ANYATTN_OK == 0 && ANYATTN_ERROR_VALUE == 1 && ANYATTN_ERROR_TYPE == 2 &&
              ANYATTN_ERROR_UNSUPPORTED == 3 && ANYATTN_ERROR_DEVICE == 4 &&
              ANYATTN_ERROR_CANCELLED == 5 && ANYATTN_ERROR_OUT_OF_MEMORY == 6 &&
              ANYATTN_ERROR_INTERNAL == 7);
static_assert(ANYATTN_PRECISION_FLOAT32 == 0 && ANYATTN_PRECISION_TF32 == 1);
static_assert(ANYATTN_OUTPUT_OUT == 0 && ANYATTN_OUTPUT_LSE == 1 && ANYATTN_OUTPUT_MAX == 2 &&
              ANYATTN_OUTPUT_DQ == 3 && ANYATTN_OUTPUT_DK == 4 && ANYATTN_OUTPUT_DV == 5 &&
              ANYATTN_OUTPUT_DBIAS == 6 && ANYATTN_OUTPUT_DSINKS == 7);

template <class Wanted, class Function>
constexpr bool is(Function* /*function*/) {
  return std::is_same_v<Function, Wanted>;
}

static_assert(is<int32_t()>(anyattn_c_api_version));
static_assert(is<Text()>(anyattn_last_error));
static_assert(is<int32_t(const AnyattnForward*, Text, AnyattnPlan**)>(anyattn_plan));
static_assert(is<int32_t(const AnyattnBackward*, Text, AnyattnPlan**)>(anyattn_plan_backward));
static_assert(
    is<int32_t(const AnyattnPlan*, const AnyattnForward*, const AnyattnContext*)>(anyattn_run));
static_assert(is<int32_t(const AnyattnPlan*, const AnyattnBackward*, const AnyattnContext*)>(
    anyattn_run_backward));
static_assert(is<int32_t(const AnyattnJvp*, Text, AnyattnPlan**)>(anyattn_plan_jvp));
static_assert(
    is<int32_t(const AnyattnPlan*, const AnyattnJvp*, const AnyattnContext*)>(anyattn_run_jvp));
static_assert(is<void(AnyattnPlan*)>(anyattn_plan_destroy));
static_assert(is<int32_t(const AnyattnPlan*, size_t*)>(anyattn_plan_workspace_bytes));
static_assert(is<int32_t(const AnyattnPlan*, AnyattnPlanInfo*)>(anyattn_plan_info));
static_assert(is<int32_t(const AnyattnForward*, int32_t, AnyattnLayout*)>(anyattn_output_layout));
static_assert(
    is<int32_t(const AnyattnBackward*, int32_t, AnyattnLayout*)>(anyattn_output_layout_backward));
static_assert(is<int32_t(const AnyattnAppend*)>(anyattn_append_kv_validate));
static_assert(is<int32_t(const AnyattnAppend*, const AnyattnContext*)>(anyattn_append_kv));
static_assert(
    is<int32_t(const AnyattnMerge*, int32_t, AnyattnLayout*)>(anyattn_merge_output_layout));
static_assert(is<int32_t(const AnyattnMerge*, size_t*)>(anyattn_merge_workspace_bytes));
static_assert(is<int32_t(const AnyattnMerge*, const AnyattnContext*)>(anyattn_merge));
static_assert(is<int32_t(AnyattnBuildInfo*)>(anyattn_build_info));
static_assert(is<int32_t(size_t*)>(anyattn_device_count));
static_assert(is<int32_t(size_t, AnyattnDeviceInfo*)>(anyattn_device_info));

}  // namespace

int main() {}
