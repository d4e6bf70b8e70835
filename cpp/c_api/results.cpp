#include "c_api/results.h"

#include <algorithm>
#include <utility>

#include "core/problem/require.h"

namespace anyattn::c_api {
namespace {

AnyattnLayout to_c(const Layout& layout) {
  core::require(layout.shape.size() <= ANYATTN_MAX_NDIM, "the output has ", layout.shape.size(),
                " axes, and an AnyattnLayout holds ", ANYATTN_MAX_NDIM, ".");
  AnyattnLayout c{layout.dtype, static_cast<int32_t>(layout.shape.size()), layout.dtype.bits / 8U};
  for (const int64_t size : layout.shape) c.bytes *= size;
  std::ranges::copy(layout.shape, c.shape);
  std::ranges::copy(layout.strides, c.strides);
  return c;
}

}  // namespace

AnyattnLayout layout_of(const Forward& call, AnyattnOutput output) {
  const OutputLayouts all = output_layouts(call);
  if (output == ANYATTN_OUTPUT_OUT) return to_c(all.out);
  if (output == ANYATTN_OUTPUT_LSE || output == ANYATTN_OUTPUT_MAX) return to_c(all.lse);
  core::fail("output is ", output, "; the forward pass has out, lse and max.");
}

AnyattnLayout layout_of(const Backward& call, AnyattnOutput output) {
  const GradientLayouts all = output_layouts(call);
  if (output == ANYATTN_OUTPUT_DQ) return to_c(all.dq);
  if (output == ANYATTN_OUTPUT_DK) return to_c(all.dk);
  if (output == ANYATTN_OUTPUT_DV && call.v != nullptr) return to_c(all.dv);
  if (output == ANYATTN_OUTPUT_DBIAS && all.dbias) return to_c(*all.dbias);
  if (output == ANYATTN_OUTPUT_DSINKS && all.dsinks) return to_c(*all.dsinks);
  core::fail("output is ", output,
             "; the backward pass has dq and dk, and dv, dbias and dsinks if it has their inputs.");
}

AnyattnLayout layout_of(const Merge& call, AnyattnOutput output) {
  const OutputLayouts all = output_layouts(call);
  if (output == ANYATTN_OUTPUT_OUT) return to_c(all.out);
  if (output == ANYATTN_OUTPUT_LSE) return to_c(all.lse);
  core::fail("output is ", output, "; a merge has out and lse.");
}

const char* Strings::keep(std::string text) {
  return texts_.emplace_front(std::move(text)).c_str();
}

const char* const* Strings::keep(const std::vector<std::string>& texts) {
  std::vector<const char*>& list = lists_.emplace_front();
  for (const std::string& text : texts) list.push_back(keep(text));
  return list.data();
}

AnyattnPlanInfo to_c(const Plan& plan, Strings& strings) {
  const std::vector<std::string> copies = plan.copies();
  return {.kernel = strings.keep(plan.kernel()),
          .target = strings.keep(plan.target()),
          .tile_queries = plan.tile().queries,
          .tile_keys = plan.tile().keys,
          .shared_bytes = plan.shared_bytes(),
          .workspace_bytes = plan.workspace_bytes(),
          .copies = strings.keep(copies),
          .copy_count = copies.size(),
          .launches = plan.launches(),
          .text = strings.keep(plan.to_string())};
}

AnyattnBuildInfo to_c(const BuildInfo& info, Strings& strings) {
  return {.version = strings.keep(info.version),
          .commit = strings.keep(info.commit),
          .compiler = strings.keep(info.compiler),
          .cuda_compiler = strings.keep(info.cuda_compiler),
          .hip_compiler = strings.keep(info.hip_compiler),
          .targets = strings.keep(info.targets),
          .target_count = info.targets.size(),
          .file = strings.keep(info.file)};
}

AnyattnDeviceInfo to_c(const DeviceInfo& info) {
  AnyattnDeviceInfo c{
      .device = info.device, .processors = info.processors, .supported = info.supported ? 1 : 0};
  info.name.copy(c.name, sizeof c.name - 1);
  info.target.copy(c.target, sizeof c.target - 1);
  return c;
}

}  // namespace anyattn::c_api
