// Each function of the C API, and each way in which one fails.
#include <algorithm>
#include <cmath>
#include <new>
#include <numbers>
#include <thread>

#include "anyattn/c_api.h"
#include "c_api/status.h"
#include "testing.h"

namespace anyattn::testing {
namespace {

using Where = std::source_location;

void ok(AnyattnStatus status, Where where = Where::current()) {
  if (status != ANYATTN_OK) std::cerr << anyattn_last_error() << '\n';
  check(status == ANYATTN_OK, where);
}

void fails(AnyattnStatus status, AnyattnStatus wanted, std::string_view text,
           Where where = Where::current()) {
  check(status == wanted &&
            std::string_view(anyattn_last_error()).find(text) != std::string_view::npos,
        where);
}

bool is_all(Array& array, float wanted) {
  return std::ranges::all_of(array.values<float>(),
                             [&](float x) { return std::abs(x - wanted) < 1e-5F; });
}

bool has_shape(const AnyattnLayout& layout, const std::vector<int64_t>& shape) {
  return std::ranges::equal(std::span(layout.shape, layout.ndim), shape);
}

/// Every score is 4 * 0.5 * 2 / sqrt(4) = 2, and every value 3.
struct Call {
  Call() {
    q.allocate(0.5F), k.allocate(2.0F), v.allocate(3.0F);
    for (Array* array : {&out, &lse, &max}) array->allocate(NAN);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { anyattn_plan_destroy(plan); }

  AnyattnContext context_for(size_t bytes) {
    workspace.resize(bytes);
    return {sizeof(AnyattnContext), nullptr, workspace.data(), bytes};
  }

  AnyattnContext context() {
    size_t bytes = 0;
    ok(anyattn_plan_workspace_bytes(plan, &bytes));
    return context_for(bytes);
  }

  Array q{{5, 2, 4}}, k{{10, 1, 4}}, v{{10, 1, 6}}, out{{5, 2, 6}}, lse{{2, 5}}, max{{2, 5}};
  AnyattnForward forward{sizeof forward, &q.tensor,   &k.tensor,  &v.tensor,
                         &out.tensor,    &lse.tensor, &max.tensor};
  AnyattnPlan* plan = nullptr;
  std::vector<std::byte> workspace;
};

void every_pass_runs() {
  Call call;
  ok(anyattn_plan(&call.forward, nullptr, &call.plan));
  AnyattnContext context = call.context();
  ok(anyattn_run(call.plan, &call.forward, &context));
  check(is_all(call.out, 3) && is_all(call.lse, 2 + std::numbers::ln10_v<float>) &&
        is_all(call.max, 2));

  Array dv({10, 1, 6});
  dv.allocate(NAN);
  const AnyattnBackward backward{.struct_size = sizeof backward,
                                 .dout = &call.out.tensor,
                                 .q = &call.q.tensor,
                                 .k = &call.k.tensor,
                                 .v = &call.v.tensor,
                                 .out = &call.out.tensor,
                                 .lse = &call.lse.tensor,
                                 .dv = &dv.tensor};
  fails(anyattn_run_backward(call.plan, &backward, &context), ANYATTN_ERROR_VALUE, "Plan again");
  anyattn_plan_destroy(call.plan);
  ok(anyattn_plan_backward(&backward, nullptr, &call.plan));
  context = call.context();
  ok(anyattn_run_backward(call.plan, &backward, &context));
  check(is_all(dv, 3));  // 10 rows, each with a weight of 0.1 and a dout of 3

  Array tout({5, 2, 6}), tlse({2, 5});
  tout.allocate(NAN), tlse.allocate(NAN);
  const AnyattnJvp jvp{.struct_size = sizeof jvp,
                       .q = &call.q.tensor,
                       .k = &call.k.tensor,
                       .v = &call.v.tensor,
                       .out = &call.out.tensor,
                       .lse = &call.lse.tensor,
                       .tq = &call.q.tensor,
                       .tv = &call.v.tensor,
                       .tout = &tout.tensor,
                       .tlse = &tlse.tensor};
  anyattn_plan_destroy(call.plan);
  ok(anyattn_plan_jvp(&jvp, nullptr, &call.plan));
  context = call.context();
  ok(anyattn_run_jvp(call.plan, &jvp, &context));
  check(is_all(tout, 3) && is_all(tlse, 2));  // every score grows by 2, and every value by 3
}

void a_plan_says_what_the_cpp_one_does() {
  Call call;
  ok(anyattn_plan(&call.forward, "baseline", &call.plan));
  const Plan wanted = plan(Forward{&call.q.tensor,
                                   &call.k.tensor,
                                   &call.v.tensor,
                                   &call.out.tensor,
                                   &call.lse.tensor,
                                   {},
                                   &call.max.tensor},
                           "baseline");
  AnyattnPlanInfo info{sizeof info}, again{sizeof again};
  ok(anyattn_plan_info(call.plan, &info));
  ok(anyattn_plan_info(call.plan, &again));
  check(info.text == again.text && info.text == wanted.to_string());
  check(info.kernel == wanted.kernel() && info.target == wanted.target());
  check(info.tile_queries == wanted.tile().queries && info.tile_keys == wanted.tile().keys);
  check(info.shared_bytes == wanted.shared_bytes() && info.launches == wanted.launches());
  check(info.workspace_bytes == wanted.workspace_bytes());
  check(std::ranges::equal(std::span(info.copies, info.copy_count), wanted.copies()));
  const AnyattnContext context = call.context();
  fails(anyattn_run(call.plan, &call.forward, &context), ANYATTN_ERROR_VALUE, "only be inspected");
}

void outputs_are_described() {
  Call call;
  AnyattnLayout layout{};
  ok(anyattn_output_layout(&call.forward, ANYATTN_OUTPUT_OUT, &layout));
  check(has_shape(layout, {5, 2, 6}) && layout.strides[0] == 12 && layout.bytes == 240);
  for (const AnyattnOutput output : {ANYATTN_OUTPUT_LSE, ANYATTN_OUTPUT_MAX}) {
    ok(anyattn_output_layout(&call.forward, output, &layout));
    check(has_shape(layout, {2, 5}) && layout.dtype.bits == 32);
  }
  fails(anyattn_output_layout(&call.forward, ANYATTN_OUTPUT_DQ, &layout), ANYATTN_ERROR_VALUE,
        "output is 3");

  const Array bias({5, 10}), sinks({2});
  AnyattnOptions options{
      .struct_size = sizeof options, .bias = &bias.tensor, .sinks = &sinks.tensor};
  AnyattnBackward backward{.struct_size = sizeof backward,
                           .q = &call.q.tensor,
                           .k = &call.k.tensor,
                           .v = &call.v.tensor,
                           .options = &options};
  const std::vector<int64_t> shapes[] = {{5, 2, 4}, {10, 1, 4}, {10, 1, 6}, {5, 10}, {2}};
  for (AnyattnOutput output = ANYATTN_OUTPUT_DQ; output <= ANYATTN_OUTPUT_DSINKS; ++output) {
    ok(anyattn_output_layout_backward(&backward, output, &layout));
    check(has_shape(layout, shapes[output - ANYATTN_OUTPUT_DQ]));
  }
  options = {.struct_size = sizeof options, .v_dim = 2};
  backward.v = nullptr;
  for (const AnyattnOutput absent :
       {ANYATTN_OUTPUT_DV, ANYATTN_OUTPUT_DBIAS, ANYATTN_OUTPUT_DSINKS})
    fails(anyattn_output_layout_backward(&backward, absent, &layout), ANYATTN_ERROR_VALUE,
          "inputs");
}

void keys_are_appended() {
  Array cache({3, 1, 4}), k({3, 1, 4}), starts({}, {kDLInt, 32, 1});
  const AnyattnAppend call{.struct_size = sizeof call,
                           .k_cache = &cache.tensor,
                           .k = &k.tensor,
                           .starts = &starts.tensor};
  ok(anyattn_append_kv_validate(&call));
  cache.allocate(NAN), k.allocate(7.0F), starts.allocate(0);
  ok(anyattn_append_kv(&call, nullptr));
  check(is_all(cache, 7));
  k.tensor.shape[2] = 3;
  fails(anyattn_append_kv_validate(&call), ANYATTN_ERROR_VALUE, "(3, 1, 3)");
}

void parts_merge() {
  Call call;
  call.max.allocate(0.0F);
  Array part({5, 2, 6});
  part.allocate(4.0F);
  const std::vector<AnyattnPartial> parts(20, {sizeof parts[0], &part.tensor, &call.max.tensor});
  const AnyattnMerge all{sizeof all, parts.data(), parts.size(), &call.out.tensor,
                         &call.lse.tensor};
  AnyattnLayout layout{};
  ok(anyattn_merge_output_layout(&all, ANYATTN_OUTPUT_LSE, &layout));
  check(has_shape(layout, {2, 5}));
  fails(anyattn_merge(&all, nullptr), ANYATTN_ERROR_VALUE, "workspace_bytes is 0");
  size_t bytes = 0;
  ok(anyattn_merge_workspace_bytes(&all, &bytes));
  const AnyattnContext context = call.context_for(bytes);
  ok(anyattn_merge(&all, &context));
  check(is_all(call.out, 4) && is_all(call.lse, std::log(20.0F)));
}

void the_build_and_the_devices_are_described() {
  check(anyattn_c_api_version() == ANYATTN_C_API_VERSION);
  AnyattnBuildInfo build{sizeof build};
  ok(anyattn_build_info(&build));
  const auto [version, commit, compiler, cuda_compiler, targets, file, hip_compiler] = build_info();
  check(build.version == version && build.commit == commit && build.compiler == compiler);
  check(build.cuda_compiler == cuda_compiler && build.hip_compiler == hip_compiler);
  check(build.file == file &&
        std::ranges::equal(std::span(build.targets, build.target_count), targets));

  size_t count = 0;
  ok(anyattn_device_count(&count));
  AnyattnDeviceInfo last{sizeof last};
  ok(anyattn_device_info(count - 1, &last));
  const auto [device, name, target, processors, supported] = devices().back();
  check(last.device.device_type == device.device_type && last.name == name &&
        last.target == target);
  check(last.processors == processors && (last.supported != 0) == supported);
  fails(anyattn_device_info(count, &last), ANYATTN_ERROR_VALUE, "the count of devices");
}

void failures_are_statuses() {
  Call call;
  ok(anyattn_plan(&call.forward, nullptr, &call.plan));
  AnyattnContext context = call.context();
  context.cancel = [](void*) { return 1; };
  context.threads = 1;
  fails(anyattn_run(call.plan, &call.forward, &context), ANYATTN_ERROR_CANCELLED, "cancelled");

  AnyattnPlan* plan = call.plan;
  call.q.tensor.dtype = {kDLInt, 32, 1};
  fails(anyattn_plan(&call.forward, nullptr, &plan), ANYATTN_ERROR_TYPE, "int32");
  check(plan == nullptr);

  // NOLINTNEXTLINE(bugprone-std-exception-baseclass): a `cancel` in C++ may throw anything
  const auto status_for = [](auto error) { return c_api::status_of([&] { throw error; }); };
  fails(status_for(UnsupportedError("no kernel")), ANYATTN_ERROR_UNSUPPORTED, "no kernel");
  fails(status_for(DeviceError("no driver")), ANYATTN_ERROR_DEVICE, "no driver");
  fails(status_for(std::bad_alloc()), ANYATTN_ERROR_OUT_OF_MEMORY, "out of memory");
  fails(status_for(std::logic_error(std::string(9999, 'x'))), ANYATTN_ERROR_INTERNAL, "xxx");
  fails(status_for(1), ANYATTN_ERROR_INTERNAL, "unknown type");
}

void null_pointers_are_named() {
  Call call;
  const auto refused = [](AnyattnStatus status, const std::string& name,
                          Where where = Where::current()) {
    fails(status, ANYATTN_ERROR_VALUE, name + " is null", where);
  };
  const AnyattnMerge no_parts{sizeof no_parts, nullptr, 1};
  refused(anyattn_plan(nullptr, nullptr, &call.plan), "call");
  refused(anyattn_plan(&call.forward, nullptr, nullptr), "plan");
  refused(anyattn_output_layout(&call.forward, ANYATTN_OUTPUT_OUT, nullptr), "layout");
  refused(anyattn_run(nullptr, &call.forward, nullptr), "plan");
  refused(anyattn_merge(&no_parts, nullptr), "parts");
  refused(anyattn_build_info(nullptr), "info");
  refused(anyattn_device_count(nullptr), "count");
}

void each_thread_has_its_own_last_error() {
  fails(anyattn_device_count(nullptr), ANYATTN_ERROR_VALUE, "count");
  std::thread([] {
    check(*anyattn_last_error() == '\0');
    fails(anyattn_build_info(nullptr), ANYATTN_ERROR_VALUE, "info");
  }).join();
  size_t count = 0;
  fails(anyattn_device_count(&count), ANYATTN_OK, "count is null");
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({every_pass_runs, a_plan_says_what_the_cpp_one_does, outputs_are_described,
                  keys_are_appended, parts_merge, the_build_and_the_devices_are_described,
                  failures_are_statuses, null_pointers_are_named,
                  each_thread_has_its_own_last_error});
}
