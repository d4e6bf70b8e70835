// The C API, for C99 and for any language that can call C. A binary that is built against it runs
// with every later libanyattn.so.
//
// - Set a struct's `struct_size` to its sizeof, and zero the fields that you do not use. Zero is
//   always the default. Fields are only ever added last, and no struct has padding.
// - A function that can fail returns a status, and `anyattn_last_error` says why. None throws.
// - The library keeps no pointer to a struct or a DLTensor after it returns.
// - Any function may be called from any thread.
//
// A field means what its namesake does in attention.h, cache.h, merge.h or info.h.
#ifndef ANYATTN_C_API_H
#define ANYATTN_C_API_H

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#include "anyattn/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Rises whenever a function, a field or a constant is added.
#define ANYATTN_C_API_VERSION 1

/// The ANYATTN_C_API_VERSION of the library that is loaded.
ANYATTN_API int32_t anyattn_c_api_version(void);

// Errors.

/// Later versions may add failures, so compare with ANYATTN_OK.
typedef int32_t AnyattnStatus;
enum {
  ANYATTN_OK = 0,
  // These three come before any work is launched.
  ANYATTN_ERROR_VALUE = 1,        ///< A wrong shape, device, value or `struct_size`
  ANYATTN_ERROR_TYPE = 2,         ///< A wrong element type
  ANYATTN_ERROR_UNSUPPORTED = 3,  ///< No kernel for the call, or a field from a later version

  ANYATTN_ERROR_DEVICE = 4,         ///< The GPU's driver or runtime reported a failure
  ANYATTN_ERROR_CANCELLED = 5,      ///< `cancel` stopped the call. The outputs are partly written
  ANYATTN_ERROR_OUT_OF_MEMORY = 6,  ///< On the host
  ANYATTN_ERROR_INTERNAL = 7
};

/// Why this thread's latest failed call failed, or "" if none has. Valid until its next failure.
ANYATTN_API const char* anyattn_last_error(void);

// Values. The structs without a `struct_size` never change.

/// 0 is false, and anything else is true. It is this wide so that no struct needs padding.
typedef int64_t AnyattnBool;

/// For an option whose default is not the number 0. A nonzero value without `is_set` is an error.
typedef struct AnyattnOptionalInt {
  AnyattnBool is_set;
  int64_t value;
} AnyattnOptionalInt;

typedef struct AnyattnOptionalDouble {
  AnyattnBool is_set;
  double value;
} AnyattnOptionalDouble;

/// Initialises either of those, as in `.window_left = ANYATTN_SOME(255)`.
#define ANYATTN_SOME(value) {1, (value)}

/// How a GPU multiplies float32.
typedef int64_t AnyattnPrecision;
enum { ANYATTN_PRECISION_FLOAT32 = 0, ANYATTN_PRECISION_TF32 = 1 };

/// Where and how a call runs. A null pointer to it gives the defaults.
typedef struct AnyattnContext {
  size_t struct_size;
  void* stream;  ///< GPU: the cudaStream_t or hipStream_t. The call does not wait for it
  /// On the tensors' device, and aligned to 16. It need not be zeroed, and is the call's until its
  /// work has ended.
  void* workspace;
  size_t workspace_bytes;  ///< Its size, which is checked against what the call needs
  int64_t threads;         ///< CPU: the most to use. 0 is ANYATTN_NUM_THREADS, else every core
  /// CPU: polled often, on the calling thread. Anything but 0 stops the call.
  int32_t (*cancel)(void* cancel_data);
  void* cancel_data;
} AnyattnContext;

// Attention.

/// Give an option as `x` or as `x_tensor`, not both. Every tensor lies on q's device.
typedef struct AnyattnOptions {
  size_t struct_size;
  AnyattnOptionalDouble scale;  ///< Default: D ** -0.5
  AnyattnBool causal;
  AnyattnOptionalInt q_offset;  ///< The first query's position. Default: Sk - Sq
  const DLTensor* q_offset_tensor;
  AnyattnOptionalInt window_left;  ///< Default: no limit
  AnyattnOptionalInt window_right;

  const DLTensor* q_lengths;
  const DLTensor* kv_lengths;
  const DLTensor* kv_starts;
  const DLTensor* cu_seqlens_q;
  const DLTensor* cu_seqlens_k;
  int64_t max_seqlen_q;  ///< 0: not known
  int64_t max_seqlen_k;

  AnyattnBool deterministic;

  int64_t chunk;  ///< 0: none
  const DLTensor* key_range_start;
  const DLTensor* key_range_end;
  const DLTensor* bias;
  const DLTensor* mask;
  double softcap;  ///< 0: none
  const DLTensor* alibi_slopes;
  const DLTensor* sinks;

  double dropout;
  AnyattnOptionalInt seed;
  const DLTensor* seed_tensor;
  int64_t dropout_offset[4];  ///< Batch, head, query and key
  const DLTensor* dropout_offset_tensor;

  AnyattnPrecision precision;

  const DLTensor* page_table;
  int64_t num_splits;  ///< 0: the planner chooses

  double q_descale;  ///< 0: none
  const DLTensor* q_descale_tensor;
  double k_descale;
  const DLTensor* k_descale_tensor;
  double v_descale;
  const DLTensor* v_descale_tensor;

  AnyattnBool batch_invariant;
  const DLTensor* draft_mask;

  int64_t v_dim;  ///< With a null v: v is the first `v_dim` columns of k

  const DLTensor* indices;
  int64_t block_size_queries;  ///< 0: 1
  int64_t block_size_keys;

  AnyattnOptionalInt sm_margin;
} AnyattnOptions;

/// out = softmax(scale * q k^T, masked) v. The tensors share a device and may have any strides.
typedef struct AnyattnForward {
  size_t struct_size;
  const DLTensor* q;              ///< [*batch, Sq, H, D]
  const DLTensor* k;              ///< [*batch, Sk, Hk, D]
  const DLTensor* v;              ///< [*batch, Sk, Hk, Dv]
  const DLTensor* out;            ///< [*batch, Sq, H, Dv]
  const DLTensor* lse;            ///< Optional. [*batch, H, Sq]
  const DLTensor* max;            ///< Optional, and like lse: each row's largest score
  const AnyattnOptions* options;  ///< Null for the defaults
} AnyattnForward;

/// The gradients of a forward call with the same q, k, v and options.
typedef struct AnyattnBackward {
  size_t struct_size;
  const DLTensor* dout;
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* out;
  const DLTensor* lse;
  const DLTensor* dlse;  ///< Optional
  /// The results. One that is null is not computed.
  const DLTensor* dq;
  const DLTensor* dk;
  const DLTensor* dv;
  const DLTensor* dbias;
  const DLTensor* dsinks;
  const AnyattnOptions* options;  ///< Null for the defaults
} AnyattnBackward;

/// Forward mode: the tangents of the results of a forward call with the same q, k, v and options.
typedef struct AnyattnJvp {
  size_t struct_size;
  const DLTensor* q;
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* out;
  const DLTensor* lse;
  /// The inputs' tangents. One that is null counts as zeros.
  const DLTensor* tq;
  const DLTensor* tk;
  const DLTensor* tv;
  const DLTensor* tout;           ///< The result. Like out
  const DLTensor* tlse;           ///< Optional. Like lse
  const AnyattnOptions* options;  ///< Null for the defaults
} AnyattnJvp;

/// The decisions made for a call. It is immutable, so threads may share it.
typedef struct AnyattnPlan AnyattnPlan;

/// Checks a call and chooses its kernel. It reads no tensor's memory, so `data` may still be null.
/// `target` is null for the tensors' device. A plan for another, such as "sm90", can be inspected
/// but not run. On failure `*plan` is null.
ANYATTN_API AnyattnStatus anyattn_plan(const AnyattnForward* call, const char* target,
                                       AnyattnPlan** plan);
ANYATTN_API AnyattnStatus anyattn_plan_backward(const AnyattnBackward* call, const char* target,
                                                AnyattnPlan** plan);
ANYATTN_API AnyattnStatus anyattn_plan_jvp(const AnyattnJvp* call, const char* target,
                                           AnyattnPlan** plan);

/// Runs a call that has the shapes, strides, types, options and device of the planned one.
ANYATTN_API AnyattnStatus anyattn_run(const AnyattnPlan* plan, const AnyattnForward* call,
                                      const AnyattnContext* context);
ANYATTN_API AnyattnStatus anyattn_run_backward(const AnyattnPlan* plan, const AnyattnBackward* call,
                                               const AnyattnContext* context);
ANYATTN_API AnyattnStatus anyattn_run_jvp(const AnyattnPlan* plan, const AnyattnJvp* call,
                                          const AnyattnContext* context);

/// Takes null too. Work that is already on a stream does not need its plan.
ANYATTN_API void anyattn_plan_destroy(AnyattnPlan* plan);

ANYATTN_API AnyattnStatus anyattn_plan_workspace_bytes(const AnyattnPlan* plan, size_t* bytes);

/// The library fills all but `struct_size`. The strings live as long as the plan.
typedef struct AnyattnPlanInfo {
  size_t struct_size;
  const char* kernel;
  const char* target;
  int64_t tile_queries;
  int64_t tile_keys;
  size_t shared_bytes;
  size_t workspace_bytes;
  const char* const* copies;  ///< The inputs, such as "q", that are copied to the workspace
  size_t copy_count;
  int64_t launches;
  const char* text;  ///< All of the above, for people, and what ruled out each faster kernel
} AnyattnPlanInfo;

ANYATTN_API AnyattnStatus anyattn_plan_info(const AnyattnPlan* plan, AnyattnPlanInfo* info);

// The outputs to allocate.

typedef int32_t AnyattnOutput;
enum {
  ANYATTN_OUTPUT_OUT = 0,
  ANYATTN_OUTPUT_LSE = 1,
  ANYATTN_OUTPUT_MAX = 2,
  ANYATTN_OUTPUT_DQ = 3,
  ANYATTN_OUTPUT_DK = 4,
  ANYATTN_OUTPUT_DV = 5,
  ANYATTN_OUTPUT_DBIAS = 6,
  ANYATTN_OUTPUT_DSINKS = 7
};

#define ANYATTN_MAX_NDIM 64

/// A dense tensor without its memory. Strides count elements.
typedef struct AnyattnLayout {
  DLDataType dtype;
  int32_t ndim;
  size_t bytes;  ///< To allocate
  int64_t shape[ANYATTN_MAX_NDIM];
  int64_t strides[ANYATTN_MAX_NDIM];
} AnyattnLayout;

/// Checks a call's inputs and options, and describes one of its outputs. Asking for one that the
/// call cannot have, such as dbias without a bias, is an error.
ANYATTN_API AnyattnStatus anyattn_output_layout(const AnyattnForward* call, AnyattnOutput output,
                                                AnyattnLayout* layout);
ANYATTN_API AnyattnStatus anyattn_output_layout_backward(const AnyattnBackward* call,
                                                         AnyattnOutput output,
                                                         AnyattnLayout* layout);

// Writing new keys and values into a cache.

/// A sequence's token i goes to its position starts + i. A write out of range is dropped.
typedef struct AnyattnAppend {
  size_t struct_size;
  const DLTensor* k_cache;  ///< [*batch, capacity, Hk, D], or [pages, page_size, Hk, D]
  const DLTensor* v_cache;  ///< Optional, together with v
  const DLTensor* k;        ///< [*batch, S, Hk, D], or with `cu_seqlens` [total, Hk, D]
  const DLTensor* v;
  const DLTensor* starts;
  const DLTensor* slots;
  const DLTensor* page_table;
  const DLTensor* cu_seqlens;
  const DLTensor* rotary_cos;
  const DLTensor* rotary_sin;
  AnyattnBool rotary_interleaved;
  double k_descale;  ///< 0: none
  const DLTensor* k_descale_tensor;
  double v_descale;
  const DLTensor* v_descale_tensor;
} AnyattnAppend;

/// Fails as `anyattn_append_kv` would for these shapes and types. It reads no memory.
ANYATTN_API AnyattnStatus anyattn_append_kv_validate(const AnyattnAppend* call);

/// Needs no plan and no workspace.
ANYATTN_API AnyattnStatus anyattn_append_kv(const AnyattnAppend* call,
                                            const AnyattnContext* context);

// Joining the results of attention over several parts of the keys.

typedef struct AnyattnPartial {
  size_t struct_size;
  const DLTensor* out;  ///< [*batch, Sq, H, Dv]
  const DLTensor* lse;  ///< [*batch, H, Sq]
  AnyattnBool stacked;  ///< Whether both have one more axis in front, over many parts
} AnyattnPartial;

typedef struct AnyattnMerge {
  size_t struct_size;
  const AnyattnPartial* parts;  ///< An array. Set `struct_size` in every element
  size_t part_count;
  const DLTensor* out;
  const DLTensor* lse;  ///< Optional
} AnyattnMerge;

ANYATTN_API AnyattnStatus anyattn_merge_output_layout(const AnyattnMerge* call,
                                                      AnyattnOutput output, AnyattnLayout* layout);
/// 0 unless there are over 16 parts.
ANYATTN_API AnyattnStatus anyattn_merge_workspace_bytes(const AnyattnMerge* call, size_t* bytes);
ANYATTN_API AnyattnStatus anyattn_merge(const AnyattnMerge* call, const AnyattnContext* context);

// What was built, and what it can run on. The library fills all but `struct_size`.

/// The strings live as long as the library is loaded.
typedef struct AnyattnBuildInfo {
  size_t struct_size;
  const char* version;
  const char* commit;
  const char* compiler;
  const char* cuda_compiler;   ///< "" unless NVIDIA's kernels were built
  const char* hip_compiler;    ///< "" unless AMD's kernels were built
  const char* const* targets;  ///< Those that have kernels, such as "avx2" and "sm90a"
  size_t target_count;
  const char* file;  ///< The binary that holds this code
} AnyattnBuildInfo;

ANYATTN_API AnyattnStatus anyattn_build_info(AnyattnBuildInfo* info);

typedef struct AnyattnDeviceInfo {
  size_t struct_size;
  DLDevice device;
  char name[256];
  char target[32];        ///< Such as "avx512", "sm90" or "gfx942"
  int64_t processors;     ///< The CPU's threads, or a GPU's multiprocessors
  AnyattnBool supported;  ///< Whether this build has kernels for it
} AnyattnDeviceInfo;

/// Device 0 is the CPU. Then comes every GPU that this build can see.
ANYATTN_API AnyattnStatus anyattn_device_count(size_t* count);
ANYATTN_API AnyattnStatus anyattn_device_info(size_t index, AnyattnDeviceInfo* info);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif
