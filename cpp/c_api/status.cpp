#include "c_api/status.h"

#include <cstdio>
#include <new>

#include "anyattn/errors.h"

namespace anyattn::c_api {
namespace {

/// Not a string, so that recording needs no memory and a thread's exit runs none of our code.
thread_local char last_error[4096];

AnyattnStatus record(AnyattnStatus status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

}  // namespace

AnyattnStatus record_exception() noexcept {
  try {
    throw;
  } catch (const ValueError& error) {
    return record(ANYATTN_ERROR_VALUE, error.what());
  } catch (const TypeError& error) {
    return record(ANYATTN_ERROR_TYPE, error.what());
  } catch (const UnsupportedError& error) {
    return record(ANYATTN_ERROR_UNSUPPORTED, error.what());
  } catch (const DeviceError& error) {
    return record(ANYATTN_ERROR_DEVICE, error.what());
  } catch (const Cancelled& error) {
    return record(ANYATTN_ERROR_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return record(ANYATTN_ERROR_OUT_OF_MEMORY, "attention: the host is out of memory.");
  } catch (const std::exception& error) {
    return record(ANYATTN_ERROR_INTERNAL, error.what());
  } catch (...) {
    return record(ANYATTN_ERROR_INTERNAL, "attention: an exception of an unknown type.");
  }
}

}  // namespace anyattn::c_api

const char* anyattn_last_error() { return anyattn::c_api::last_error; }
