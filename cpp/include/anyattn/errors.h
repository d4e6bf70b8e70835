// What the library throws. The first three come before any work is launched.
#pragma once

#include <stdexcept>

#include "anyattn/export.h"

namespace anyattn {

/// An argument has a wrong shape, device or value.
class ANYATTN_API ValueError : public std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has a wrong element type.
class ANYATTN_API TypeError : public std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The call is valid, but this build has no kernel for it on this device.
class ANYATTN_API UnsupportedError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The GPU's driver or runtime reported a failure.
class ANYATTN_API DeviceError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// `Context::cancel` stopped the call. The outputs are partly written.
class ANYATTN_API Cancelled : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace anyattn
