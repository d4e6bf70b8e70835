// The C API's functions. Each converts its arguments, and calls the C++ API.
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "anyattn/anyattn.h"
#include "anyattn/c_api.h"
#include "c_api/arguments.h"
#include "c_api/results.h"
#include "c_api/sized.h"
#include "c_api/status.h"
#include "core/problem/require.h"

using namespace anyattn;
using namespace anyattn::c_api;

struct AnyattnPlan {
  explicit AnyattnPlan(Plan made) : plan(std::move(made)) {}

  /// Made on first use, since its text asks every kernel why it was passed over.
  const AnyattnPlanInfo& info() const {
    const std::scoped_lock lock(mutex_);
    if (!info_) info_ = to_c(plan, strings_);
    return *info_;
  }

  Plan plan;

 private:
  mutable std::mutex mutex_;
  mutable Strings strings_;
  mutable std::optional<AnyattnPlanInfo> info_;
};

namespace {

template <class Call>
AnyattnStatus plan_call(const Call* call, const char* target, AnyattnPlan** result) {
  return status_of([&] {
    pointee(result, "plan") = nullptr;
    *result = new AnyattnPlan(plan(to_cpp(call), target == nullptr ? "" : target));
  });
}

template <class Call>
AnyattnStatus run_call(const AnyattnPlan* handle, const Call* call, const AnyattnContext* context) {
  return status_of([&] {
    const Plan& plan = pointee(handle, "plan").plan;
    const auto converted = to_cpp(call);
    run(plan, converted, to_cpp(context, plan.workspace_bytes()));
  });
}

template <class Use>
AnyattnStatus with_merge(const AnyattnMerge* call, Use use) {
  return status_of([&] {
    std::vector<Partial> parts;
    use(to_cpp(call, parts));
  });
}

}  // namespace

int32_t anyattn_c_api_version() { return ANYATTN_C_API_VERSION; }

AnyattnStatus anyattn_plan(const AnyattnForward* call, const char* target, AnyattnPlan** plan) {
  return plan_call(call, target, plan);
}

AnyattnStatus anyattn_plan_backward(const AnyattnBackward* call, const char* target,
                                    AnyattnPlan** plan) {
  return plan_call(call, target, plan);
}

AnyattnStatus anyattn_plan_jvp(const AnyattnJvp* call, const char* target, AnyattnPlan** plan) {
  return plan_call(call, target, plan);
}

AnyattnStatus anyattn_run(const AnyattnPlan* plan, const AnyattnForward* call,
                          const AnyattnContext* context) {
  return run_call(plan, call, context);
}

AnyattnStatus anyattn_run_backward(const AnyattnPlan* plan, const AnyattnBackward* call,
                                   const AnyattnContext* context) {
  return run_call(plan, call, context);
}

AnyattnStatus anyattn_run_jvp(const AnyattnPlan* plan, const AnyattnJvp* call,
                              const AnyattnContext* context) {
  return run_call(plan, call, context);
}

void anyattn_plan_destroy(AnyattnPlan* plan) { delete plan; }

AnyattnStatus anyattn_plan_workspace_bytes(const AnyattnPlan* plan, size_t* bytes) {
  return status_of([&] { pointee(bytes, "bytes") = pointee(plan, "plan").plan.workspace_bytes(); });
}

AnyattnStatus anyattn_plan_info(const AnyattnPlan* plan, AnyattnPlanInfo* info) {
  return status_of([&] { write(pointee(plan, "plan").info(), info, "info"); });
}

AnyattnStatus anyattn_output_layout(const AnyattnForward* call, AnyattnOutput output,
                                    AnyattnLayout* layout) {
  return status_of([&] { pointee(layout, "layout") = layout_of(to_cpp(call), output); });
}

AnyattnStatus anyattn_output_layout_backward(const AnyattnBackward* call, AnyattnOutput output,
                                             AnyattnLayout* layout) {
  return status_of([&] { pointee(layout, "layout") = layout_of(to_cpp(call), output); });
}

AnyattnStatus anyattn_append_kv_validate(const AnyattnAppend* call) {
  return status_of([&] { validate(to_cpp(call)); });
}

AnyattnStatus anyattn_append_kv(const AnyattnAppend* call, const AnyattnContext* context) {
  return status_of([&] { append_kv(to_cpp(call), to_cpp(context, 0)); });
}

AnyattnStatus anyattn_merge_output_layout(const AnyattnMerge* call, AnyattnOutput output,
                                          AnyattnLayout* layout) {
  return with_merge(
      call, [&](const Merge& parts) { pointee(layout, "layout") = layout_of(parts, output); });
}

AnyattnStatus anyattn_merge_workspace_bytes(const AnyattnMerge* call, size_t* bytes) {
  return with_merge(call,
                    [&](const Merge& parts) { pointee(bytes, "bytes") = workspace_bytes(parts); });
}

AnyattnStatus anyattn_merge(const AnyattnMerge* call, const AnyattnContext* context) {
  return with_merge(
      call, [&](const Merge& parts) { merge(parts, to_cpp(context, workspace_bytes(parts))); });
}

AnyattnStatus anyattn_build_info(AnyattnBuildInfo* info) {
  return status_of([&] {
    static Strings strings;
    static const AnyattnBuildInfo built = to_c(build_info(), strings);
    write(built, info, "info");
  });
}

AnyattnStatus anyattn_device_count(size_t* count) {
  return status_of([&] { pointee(count, "count") = devices().size(); });
}

AnyattnStatus anyattn_device_info(size_t index, AnyattnDeviceInfo* info) {
  return status_of([&] {
    const std::vector<DeviceInfo> all = devices();
    core::require(index < all.size(), "index is ", index, "; it must be under ", all.size(),
                  ", the count of devices.");
    write(to_c(all[index]), info, "info");
  });
}
