// anyattn._core: conversion between Python and the public C++ API, and nothing else.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "anyattn/anyattn.h"
#include "arguments.h"
#include "call.h"
#include "eager.h"
#include "tensor.h"
#include "xla.h"

namespace anyattn::bindings {
namespace {

using namespace nb::literals;

/// Each is an out, its lse, and whether they are stacked.
using Parts = std::vector<std::tuple<const Tensor*, const Tensor*, bool>>;

std::vector<Partial> to_partials(const Parts& parts) {
  std::vector<Partial> partials;
  for (const auto& [out, lse, stacked] : parts)
    partials.push_back({out->get(), lse->get(), stacked});
  return partials;
}

template <class Call>
nb::dict layouts_of(const Call& call) {
  nb::dict named;
  for_each_layout(call,
                  [&](const char* name, const Layout& layout) { named[name] = to_tuple(layout); });
  return named;
}

void bind_errors(nb::module_& module) {
  const nb::exception<UnsupportedError> unsupported(module, "UnsupportedError", PyExc_RuntimeError);
  unsupported.attr("__module__") = "anyattn";
  unsupported.attr("__doc__") = "The call is valid, but this build has no kernel for it.";
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
}

void bind_calls(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<nb::capsule, std::optional<std::string_view>>(), "capsule"_a,
           "dtype"_a = nb::none())
      .def("__init__",
           [](Tensor* self, std::vector<int64_t> shape, std::vector<int64_t> strides,
              std::string_view dtype, std::pair<int, int> device) {
             new (self) Tensor({dtype_named(dtype), std::move(shape), std::move(strides)},
                               {static_cast<DLDeviceType>(device.first), device.second});
           })
      .def("require_writable", &Tensor::require_writable)
      .def_prop_ro("dtype", [](const Tensor& self) { return name_of(self.get()->dtype); })
      .def_prop_ro("device", [](const Tensor& self) {
        return std::pair<int, int>(self.get()->device.device_type, self.get()->device.device_id);
      });

  nb::class_<Plan>(module, "Plan", "What a call would run. See `explain`.")
      .def_prop_ro("kernel", &Plan::kernel)
      .def_prop_ro("target", &Plan::target)
      .def_prop_ro(
          "tile", [](const Plan& self) { return std::pair(self.tile().queries, self.tile().keys); })
      .def_prop_ro("shared_bytes", &Plan::shared_bytes)
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_prop_ro("copies", [](const Plan& self) { return nb::tuple(nb::cast(self.copies())); })
      .def_prop_ro("launches", &Plan::launches)
      .def("__repr__", &Plan::to_string)
      .attr("__module__") = "anyattn";

  module.def("output_layouts", [](const nb::dict& values) {
    return with_call(Arguments(values), [](const auto& call) { return layouts_of(call); });
  });
  module.def(
      "plan",
      [](const nb::dict& values, std::string_view target) {
        return with_call(Arguments(values), [&](const auto& call) { return plan(call, target); });
      },
      "arguments"_a, "target"_a = "");
  module.def("launch", launch, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
}

void bind_inference(nb::module_& module) {
  module.def("validate_append",
             [](const nb::dict& values) { validate(read_append(Arguments(values))); });
  module.def("append_kv", [](const nb::dict& values, uintptr_t stream) {
    const Append call = read_append(Arguments(values));
    in_context(nullptr, stream, [&](const Context& context) { append_kv(call, context); });
  });
  module.def("describe_merge", [](const Parts& parts) {
    const std::vector<Partial> partials = to_partials(parts);
    const Merge call{partials};
    return nb::make_tuple(layouts_of(call), workspace_bytes(call));
  });
  module.def(
      "merge",
      [](const Parts& parts, const Tensor& out, const Tensor& lse, const Tensor* workspace,
         uintptr_t stream) {
        const std::vector<Partial> partials = to_partials(parts);
        in_context(workspace, stream, [&](const Context& context) {
          merge({partials, out.get(), lse.get()}, context);
        });
      },
      "parts"_a, "out"_a, "lse"_a, "workspace"_a.none(), "stream"_a);
}

void bind_info(nb::module_& module) {
  module.def("build_info", [] {
    const BuildInfo info = build_info();
    return nb::make_tuple(info.version, info.commit, info.compiler, info.cuda_compiler,
                          info.targets, info.file, info.hip_compiler);
  });
  module.def("devices", [] {
    nb::list all;
    for (const DeviceInfo& info : devices()) {
      all.append(nb::make_tuple(static_cast<int>(info.device.device_type), info.device.device_id,
                                info.name, info.target, info.processors, info.supported));
    }
    return all;
  });
  module.def("xla_handlers", [] {
    nb::list all;
    for (const XlaHandler& handler : xla_handlers()) {
      all.append(nb::make_tuple(handler.target, handler.platform, nb::capsule(handler.function)));
    }
    return all;
  });
  module.attr("OLDEST_JAXLIB") = ANYATTN_JAXLIB;
}

}  // namespace
}  // namespace anyattn::bindings

NB_MODULE(_core, module) {
  anyattn::bindings::bind_errors(module);
  anyattn::bindings::bind_calls(module);
  anyattn::bindings::bind_inference(module);
  anyattn::bindings::bind_info(module);
}
