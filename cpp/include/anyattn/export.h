#pragma once

/// Marks a name as part of the library's binary interface. Everything else is hidden.
#define ANYATTN_API __attribute__((visibility("default")))
