// The whole public C++ API.
#pragma once

#include "anyattn/attention.h"
#include "anyattn/cache.h"
#include "anyattn/errors.h"
#include "anyattn/info.h"
#include "anyattn/merge.h"
#include "anyattn/tensor_view.h"
