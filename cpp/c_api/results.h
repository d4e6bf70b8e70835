// The C++ API's results, as the C API gives them.
#pragma once

#include <forward_list>
#include <string>
#include <vector>

#include "anyattn/anyattn.h"
#include "anyattn/c_api.h"

namespace anyattn::c_api {

/// Each throws unless the call has that output.
AnyattnLayout layout_of(const Forward& call, AnyattnOutput output);
AnyattnLayout layout_of(const Backward& call, AnyattnOutput output);
AnyattnLayout layout_of(const Merge& call, AnyattnOutput output);

/// Owns the strings that C structs point to. What it returns stays valid as more is added.
class Strings {
 public:
  const char* keep(std::string text);
  const char* const* keep(const std::vector<std::string>& texts);

 private:
  std::forward_list<std::string> texts_;
  std::forward_list<std::vector<const char*>> lists_;
};

AnyattnPlanInfo to_c(const Plan& plan, Strings& strings);
AnyattnBuildInfo to_c(const BuildInfo& info, Strings& strings);
AnyattnDeviceInfo to_c(const DeviceInfo& info);

}  // namespace anyattn::c_api
