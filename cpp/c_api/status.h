// Exceptions end here, as a status and a message.
#pragma once

#include "anyattn/c_api.h"

namespace anyattn::c_api {

/// In a handler: records the current exception for `anyattn_last_error`, and gives its status.
AnyattnStatus record_exception() noexcept;

template <class Action>
AnyattnStatus status_of(Action action) noexcept {
  try {
    action();
    return ANYATTN_OK;
  } catch (...) {
    return record_exception();
  }
}

}  // namespace anyattn::c_api
