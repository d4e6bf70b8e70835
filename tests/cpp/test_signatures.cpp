// The public C++ API, as released. It passes by compiling. Add to it, but change no line.
#include <type_traits>

#include "anyattn/anyattn.h"

namespace anyattn {
namespace {

using In = const DLTensor*;
using Integer = std::optional<int64_t>;
using Real = std::optional<double>;
using IntegerOrIn = std::variant<std::monostate, int64_t, In>;
using Sizes = std::vector<int64_t>;
using std::string;

/// Converts to its own type only, and so pins a field's.
template <class T>
struct Exactly {
  template <class Field>
    requires std::is_same_v<Field, T>
  operator Field() const;  // NOLINT(misc-explicit-constructor)
};

/// Naming every field in order compiles only while none is renamed, moved or retyped. That none is
/// put between them is pinned by the same list of types without names.
template <class Aggregate, class... Fields>
constexpr bool kStartsWith = requires { Aggregate{Exactly<Fields>{}...}; };

static_assert(kStartsWith<Window, Integer, Integer> && kStartsWith<KeyRange, In, In>);
static_assert(kStartsWith<DropoutOffset, int64_t, int64_t, int64_t, int64_t>);
static_assert(kStartsWith<Options, Real, bool, IntegerOrIn, Window, In, In, In, In, In, Integer,
                          Integer, bool, Integer, KeyRange, In, In, Real, In, In, double,
                          IntegerOrIn, std::variant<DropoutOffset, In>, Precision, In, Integer,
                          Descale, Descale, Descale>);
static_assert(std::is_same_v<decltype(Options::batch_invariant), bool> &&
              std::is_same_v<decltype(Options::draft_mask), In>);
static_assert(std::is_same_v<decltype(Options::v_dim), Integer> &&
              std::is_same_v<decltype(Options::indices), In> &&
              std::is_same_v<decltype(Options::block_size), BlockSize> &&
              kStartsWith<BlockSize, int64_t, int64_t>);
static_assert(kStartsWith<Forward, In, In, In, In, In, Options, In>);
static_assert(std::is_same_v<Descale, std::variant<std::monostate, double, In>>);
static_assert(kStartsWith<Forward, In, In, In, In, In, Options>);
static_assert(kStartsWith<Backward, In, In, In, In, In, In, In, In, In, In, Options, In, In>);
static_assert(kStartsWith<Jvp, In, In, In, In, In, In, In, In, In, In, Options>);
static_assert(kStartsWith<Context, void*, void*, int, std::function<bool()>>);
static_assert(kStartsWith<Layout, DLDataType, Sizes, Sizes> && kStartsWith<Tile, int, int>);
static_assert(kStartsWith<OutputLayouts, Layout, Layout>);
static_assert(kStartsWith<GradientLayouts, Layout, Layout, Layout>);
static_assert(kStartsWith<Append, In, In, In, In, In, In, In, In, Rotary, bool, Descale, Descale>);
static_assert(kStartsWith<Rotary, In, In> && kStartsWith<Partial, In, In, bool>);
static_assert(kStartsWith<Merge, std::span<const Partial>, In, In>);
static_assert(
    kStartsWith<BuildInfo, string, string, string, string, std::vector<string>, string, string>);
static_assert(kStartsWith<DeviceInfo, DLDevice, string, string, int, bool>);

// clang-format off
static_assert(requires {
  Window{.left{}, .right{}};
  KeyRange{.start{}, .end{}};
  DropoutOffset{.batch{}, .head{}, .query{}, .key{}};
  Options{.scale{}, .causal{}, .q_offset{}, .window{}, .q_lengths{}, .kv_lengths{}, .kv_starts{},
          .cu_seqlens_q{}, .cu_seqlens_k{}, .max_seqlen_q{}, .max_seqlen_k{}, .deterministic{},
          .chunk{}, .key_range{}, .bias{}, .mask{}, .softcap{}, .alibi_slopes{}, .sinks{},
          .dropout{}, .seed{}, .dropout_offset{}, .precision{}, .page_table{}, .num_splits{},
          .q_descale{}, .k_descale{}, .v_descale{}};
  Options{.v_descale{}, .batch_invariant{}, .draft_mask{}};
  Options{.draft_mask{}, .v_dim{}, .indices{}, .block_size{}, .sm_margin{}};
  BlockSize{.queries{}, .keys{}};
  Forward{.options{}, .max{}};
  Forward{.q{}, .k{}, .v{}, .out{}, .lse{}, .options{}};
  Backward{.dout{}, .q{}, .k{}, .v{}, .out{}, .lse{}, .dlse{}, .dq{}, .dk{}, .dv{}, .options{},
           .dbias{}, .dsinks{}};
  Jvp{.q{}, .k{}, .v{}, .out{}, .lse{}, .tq{}, .tk{}, .tv{}, .tout{}, .tlse{}, .options{}};
  Context{.stream{}, .workspace{}, .threads{}, .cancel{}};
  Layout{.dtype{}, .shape{}, .strides{}};
  OutputLayouts{.out{}, .lse{}};
  GradientLayouts{.dq{}, .dk{}, .dv{}, .dbias{}, .dsinks{}};
  Tile{.queries{}, .keys{}};
  Rotary{.cos{}, .sin{}};
  Append{.k_cache{}, .v_cache{}, .k{}, .v{}, .starts{}, .slots{}, .page_table{}, .cu_seqlens{},
         .rotary{}, .rotary_interleaved{}, .k_descale{}, .v_descale{}};
  Partial{.out{}, .lse{}, .stacked{}};
  Merge{.parts{}, .out{}, .lse{}};
  BuildInfo{.version{}, .commit{}, .compiler{}, .cuda_compiler{}, .targets{}, .file{},
            .hip_compiler{}};
  DeviceInfo{.device{}, .name{}, .target{}, .processors{}, .supported{}};
  Precision::kFloat32 != Precision::kTf32;
});

static_assert(requires(const Forward forward, const Backward backward, const Jvp jvp, const Append append,
                       const Merge parts, const Plan planned, const Context context) {
  { output_layouts(forward) } -> std::same_as<OutputLayouts>;
  { output_layouts(backward) } -> std::same_as<GradientLayouts>;
  { output_layouts(parts) } -> std::same_as<OutputLayouts>;
  { plan(forward) } -> std::same_as<Plan>;
  { plan(backward) } -> std::same_as<Plan>;
  plan(forward, "sm90"), plan(backward, "sm90");
  run(planned, forward), run(planned, forward, context);
  run(planned, backward), run(planned, backward, context);
  output_layouts(jvp), plan(jvp, "sm90"), run(planned, jvp, context);
  validate(append), append_kv(append), append_kv(append, context);
  merge(parts), merge(parts, context);
  { workspace_bytes(parts) } -> std::same_as<size_t>;
  { build_info() } -> std::same_as<BuildInfo>;
  { devices() } -> std::same_as<std::vector<DeviceInfo>>;
  { planned.kernel() + planned.target() + planned.to_string() } -> std::same_as<string>;
  { planned.tile() } -> std::same_as<Tile>;
  { planned.shared_bytes() + planned.workspace_bytes() } -> std::same_as<size_t>;
  { planned.copies() } -> std::same_as<std::vector<string>>;
  { planned.launches() } -> std::same_as<int64_t>;
});
// clang-format on

static_assert(requires(const void* data, DLDevice device, Sizes sizes, const TensorView view) {
  TensorView(data, device, dtypes::kFloat32, sizes);
  TensorView(data, device, dtypes::kFloat32, sizes, sizes);
  TensorView(data, device, Layout{});
  { view.get() } -> std::same_as<In>;
});

static_assert(std::tuple_size_v<GradientLayouts> == 3);
static_assert(std::is_base_of_v<std::invalid_argument, ValueError> &&
              std::is_base_of_v<std::invalid_argument, TypeError>);
static_assert(std::is_base_of_v<std::runtime_error, UnsupportedError> &&
              std::is_base_of_v<std::runtime_error, DeviceError> &&
              std::is_base_of_v<std::runtime_error, Cancelled>);

}  // namespace
}  // namespace anyattn

int main() {}
