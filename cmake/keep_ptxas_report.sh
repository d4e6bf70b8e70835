#!/bin/sh
# A compiler launcher. It saves nvcc's output beside the object file, for the compiled-code check,
# and shows all of it but ptxas's routine figures.
for argument in "$@"; do
  [ "${previous-}" = -o ] && report=$argument.ptxas
  previous=$argument
done
"$@" >"$report" 2>&1
status=$?
grep -vE '^ptxas info +: [^(]|bytes stack frame, 0 bytes spill stores' "$report" >&2
exit $status
