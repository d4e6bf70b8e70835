// Sliding-window attention from C, on the CPU, checked against the plain formula.
#include <anyattn/c_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 100, HEADS = 4, DIM = 48, WINDOW = 32 };

static float q[TOKENS][HEADS][DIM], k[TOKENS][HEADS][DIM], v[TOKENS][HEADS][DIM];
static float out[TOKENS][HEADS][DIM];

static void check(AnyattnStatus status) {
  if (status == ANYATTN_OK) return;
  fprintf(stderr, "%s\n", anyattn_last_error());
  exit(EXIT_FAILURE);
}

// For a GPU, give its memory and {kDLCUDA, index} here, and its stream in the context.
static DLTensor tensor_of(void* data) {
  static int64_t shape[] = {TOKENS, HEADS, DIM};
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = 3, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

static void attend(void) {
  const DLTensor tensors[] = {tensor_of(q), tensor_of(k), tensor_of(v), tensor_of(out)};
  const AnyattnOptions options = {
      .struct_size = sizeof options, .causal = 1, .window_left = ANYATTN_SOME(WINDOW - 1)};
  const AnyattnForward call = {.struct_size = sizeof call,
                               .q = &tensors[0],
                               .k = &tensors[1],
                               .v = &tensors[2],
                               .out = &tensors[3],
                               .options = &options};
  AnyattnPlan* plan;
  check(anyattn_plan(&call, NULL, &plan));

  AnyattnContext context = {.struct_size = sizeof context};
  check(anyattn_plan_workspace_bytes(plan, &context.workspace_bytes));
  context.workspace = malloc(context.workspace_bytes);
  check(anyattn_run(plan, &call, &context));

  AnyattnPlanInfo info = {.struct_size = sizeof info};
  check(anyattn_plan_info(plan, &info));
  puts(info.text);

  free(context.workspace);
  anyattn_plan_destroy(plan);
}

static int row_matches(int query, int head) {
  double total = 0, sums[DIM] = {0};
  for (int key = query; key >= 0 && key > query - WINDOW; --key) {
    double score = 0;
    for (int d = 0; d < DIM; ++d) score += q[query][head][d] * k[key][head][d];
    const double weight = exp(score / sqrt(DIM));
    total += weight;
    for (int d = 0; d < DIM; ++d) sums[d] += weight * v[key][head][d];
  }
  int matches = 1;
  for (int d = 0; d < DIM; ++d) matches &= fabs(out[query][head][d] - sums[d] / total) < 2e-5;
  return matches;
}

static void fill(float array[TOKENS][HEADS][DIM]) {
  for (int row = 0; row < TOKENS * HEADS; ++row)
    for (int d = 0; d < DIM; ++d) array[row / HEADS][row % HEADS][d] = rand() % 401 / 100.F - 2;
}

int main(void) {
  fill(q);
  fill(k);
  fill(v);
  attend();
  int matches = 1;
  for (int row = 0; row < TOKENS * HEADS; ++row) matches &= row_matches(row / HEADS, row % HEADS);
  puts(matches ? "matches the plain formula" : "differs from the plain formula");
  return matches ? EXIT_SUCCESS : EXIT_FAILURE;
}
