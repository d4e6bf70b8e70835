// The C API's arguments, as the C++ API takes them. Only what C alone can get wrong is checked
// here.
#pragma once

#include <cstddef>
#include <vector>

#include "anyattn/anyattn.h"
#include "anyattn/c_api.h"

namespace anyattn::c_api {

Options to_cpp(const AnyattnOptions* given);
Forward to_cpp(const AnyattnForward* given);
Backward to_cpp(const AnyattnBackward* given);
Jvp to_cpp(const AnyattnJvp* given);
Append to_cpp(const AnyattnAppend* given);
/// The result points into `parts`.
Merge to_cpp(const AnyattnMerge* given, std::vector<Partial>& parts);
Context to_cpp(const AnyattnContext* given, size_t needed_bytes);

}  // namespace anyattn::c_api
