// Checking the values of lengths, offsets, page numbers, lists and descales. Kernels are safe
// whatever those hold, so this is for the message.
#pragma once

#include "core/problem/append_problem.h"
#include "core/problem/backend_ops.h"

namespace anyattn::core {

/// Whether the call has any such array.
bool has_values_to_check(const Problem& p);

/// Throws ValueError at the first bad value. On a GPU this waits for the stream.
void check_indices(Problem problem, const BackendOps& ops, int device, const Context& context);
void check_indices(AppendProblem problem, const BackendOps& ops, int device,
                   const Context& context);

}  // namespace anyattn::core
