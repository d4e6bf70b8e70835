// Running a call on arrays that have memory. All its steps are taken here, since a small call's
// time would otherwise go into Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "arguments.h"
#include "gil.h"

namespace anyattn::bindings {

namespace nb = nanobind;

/// Calls run(context) without the GIL.
template <class Run>
void in_context(const Tensor* workspace, uintptr_t stream, Run run) {
  try {
    WithoutGil released;
    run(Context{.stream = reinterpret_cast<void*>(stream),  // NOLINT(performance-no-int-to-ptr)
                .workspace = workspace != nullptr ? workspace->data() : nullptr,
                .cancel = [&] { return released.was_interrupted(); }});
  } catch (const Cancelled&) {
    throw nb::python_error();  // what the signal's handler raised
  }
}

inline nb::tuple to_tuple(const Layout& layout) {
  return nb::make_tuple(layout.shape, layout.strides, name_of(layout.dtype));
}

/// Calls visit(name, layout) for each result that the call may have.
template <class Visit>
void for_each_layout(const Forward& call, Visit visit) {
  OutputLayouts layouts = output_layouts(call);
  Layout max = layouts.lse;
  visit("out", layouts.out), visit("lse", layouts.lse), visit("max", max);
}

template <class Visit>
void for_each_layout(const Merge& call, Visit visit) {
  OutputLayouts layouts = output_layouts(call);
  visit("out", layouts.out), visit("lse", layouts.lse);
}

template <class Visit>
void for_each_layout(const Backward& call, Visit visit) {
  GradientLayouts layouts = output_layouts(call);
  visit("dq", layouts.dq), visit("dk", layouts.dk), visit("dv", layouts.dv);
  if (layouts.dbias) visit("dbias", *layouts.dbias);
  if (layouts.dsinks) visit("dsinks", *layouts.dsinks);
}

template <class Visit>
void for_each_layout(const Jvp& call, Visit visit) {
  OutputLayouts layouts = output_layouts(call);
  visit("tout", layouts.out), visit("tlse", layouts.lse);
}

/// An EagerFramework's methods, which _frameworks/base.py describes.
class Adapter {
 public:
  Adapter(nb::handle framework, nb::handle like)
      : framework_(framework), like_(like), exchange_(framework.attr(names().exchange)) {}

  /// Adds an array to the arguments. `name` is a str.
  Tensor& add(Arguments& arguments, nb::handle name, nb::handle array) const {
    const auto key = nb::cast<std::string_view>(name);
    if (const std::optional<DLTensor> borrowed = borrow(exchange_, array))
      return arguments.add(key, *borrowed, array);
    return arguments.add(key, call_method(framework_, names().tensor, name, array));
  }

  Tensor& add_workspace(Arguments& arguments, int64_t bytes) const {
    return add(arguments, names().workspace, empty({kBytes, {bytes}, {1}}));
  }

  [[nodiscard]] nb::object empty(const Layout& layout) const {
    return call_method(framework_, names().empty, to_tuple(layout), like_);
  }

  [[nodiscard]] uintptr_t stream(DLDevice device) const {
    if (device.device_type == kDLCPU) return 0;
    return nb::cast<uintptr_t>(call_method(framework_, names().stream, like_));
  }

 private:
  /// Interned, or each lookup would miss Python's cache of methods.
  struct Names {
    nb::handle exchange = PyUnicode_InternFromString("exchange");
    nb::handle tensor = PyUnicode_InternFromString("tensor");
    nb::handle empty = PyUnicode_InternFromString("empty");
    nb::handle stream = PyUnicode_InternFromString("stream");
    nb::handle workspace = PyUnicode_InternFromString("workspace");
  };

  static const Names& names() {
    static const Names interned;
    return interned;
  }

  nb::handle framework_, like_;
  nb::object exchange_;
};

/// Returns the `wanted` results by name, but for those that are among the arrays. It plans with
/// stand-ins for them, so that a refused call allocates nothing.
inline nb::dict launch(nb::handle framework, const nb::dict& arrays, const nb::dict& settings,
                       const nb::tuple& wanted, const nb::object& out_dtype, bool heads_first) {
  const Adapter adapter(framework, PyDict_GetItemString(arrays.ptr(), "q"));
  Arguments arguments(settings);
  for (const auto [name, array] : arrays) {
    Tensor& tensor = adapter.add(arguments, name, array);
    const auto key = nb::cast<std::string_view>(name);
    if (heads_first && (key == "q" || key == "k" || key == "v")) tensor.swap_heads();
  }

  const DLDevice device = arguments.tensor("q")->device;
  std::vector<std::pair<nb::handle, const Layout*>> missing;
  with_call(arguments, [&](const auto& call) {
    for_each_layout(call, [&](std::string_view key, Layout& layout) {
      for (const nb::handle name : wanted) {
        if (nb::cast<std::string_view>(name) != key || arguments.tensor(key) != nullptr) continue;
        if (key == "out" && !out_dtype.is_none())
          layout.dtype = dtype_named(nb::cast<std::string_view>(out_dtype));
        missing.emplace_back(name, &arguments.add(key, std::move(layout), device).layout());
        return;
      }
    });
  });
  const Plan planned = with_call(arguments, [](const auto& call) { return plan(call); });

  nb::dict results;
  for (const nb::handle name : wanted) {  // in the caller's order
    const auto found = std::ranges::find(missing, name.ptr(), [](auto x) { return x.first.ptr(); });
    if (found == missing.end()) continue;
    const nb::object array = adapter.empty(*found->second);
    adapter.add(arguments, name, array).require_writable(nb::cast<std::string_view>(name));
    results[name] = array;
  }
  const Tensor* workspace = nullptr;
  if (const auto bytes = static_cast<int64_t>(planned.workspace_bytes()); bytes > 0)
    workspace = &adapter.add_workspace(arguments, bytes);
  with_call(arguments, [&](const auto& call) {
    in_context(workspace, adapter.stream(device),
               [&](const Context& context) { run(planned, call, context); });
  });
  return results;
}

}  // namespace anyattn::bindings
