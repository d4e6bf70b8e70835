#include "core/plan/workspace.h"

#include <algorithm>
#include <utility>

#include "core/plan/family.h"

namespace anyattn::core {
namespace {

using Role = Staging::Role;

/// Dense, padded rows, with each head's together. Axes along which `like` is broadcast take no
/// room, but for their terms. Only a sum outlasts a launch.
void lay_out(Staging& staging, const Strides& like, const Workload& workload) {
  Extents& extents = staging.extents;
  const Extents& terms = staging.terms;
  int64_t elements =
      round_up(extents.column * terms.column, kRowAlignment / size_of(staging.dtype));
  const auto next_stride = [&](int64_t like_stride, int64_t& extent, int64_t times = 1) -> int64_t {
    if (like_stride == 0) extent = 1;
    return like_stride == 0 && times == 1 ? 0 : std::exchange(elements, elements * extent * times);
  };
  const bool sums_columns = staging.role == Role::kSum && extents.column * terms.column == 1;
  staging.strides.column = sums_columns ? 0 : 1;
  staging.strides.token = next_stride(like.token, extents.token, terms.token);
  staging.strides.head = next_stride(like.head, extents.head, terms.head);
  staging.strides.batch.inner = next_stride(like.batch.inner, extents.batch.inner);
  staging.strides.batch.outer = next_stride(like.batch.outer, extents.batch.outer);
  for (BatchAxis loop : workload.loops) {
    const int64_t like_stride =
        staging.role == Role::kSum ? loop.strides[index_of(staging.operand)] : 0;
    staging.loop_strides.push_back(next_stride(like_stride, loop.size));
  }
  staging.bytes = elements * size_of(staging.dtype);
}

bool reads_in_place(const Workload& workload, Member member, DType dtype, int64_t columns) {
  const Operand& operand = workload.problem.*member;
  return operand.dtype == dtype && operand.fits_tensor_map(columns) &&
         std::ranges::all_of(workload.loops, [&](const BatchAxis& loop) {
           return loop.strides[index_of(member)] * size_of(operand.dtype) % kRowAlignment == 0;
         });
}

Extents extents_of_gradient(const Problem& p, Member gradient) {
  if (gradient == &Problem::dk) return p.k_extents();
  return gradient == &Problem::dv ? p.v_extents() : p.extents_of(p.*gradient);
}

}  // namespace

size_t Workspace::reserve(size_t size) {
  return std::exchange(bytes, bytes + round_up(size, kGranule));
}

bool Workspace::has(Member operand) const {
  return std::ranges::find(stagings, operand, &Staging::operand) != stagings.end();
}

const Staging* Workspace::stand_in_for(Member operand, const Problem& p) const {
  if (p.has_v_dim && operand == &Problem::dv) operand = &Problem::dk;
  if (p.has_v_dim && operand == &Problem::v && !has(operand)) operand = &Problem::k;
  const auto found = std::ranges::find(stagings, operand, &Staging::operand);
  return found != stagings.end() ? &*found : nullptr;
}

void Workspace::stage(Staging staging, const Strides& like, const Workload& workload) {
  lay_out(staging, like, workload);
  staging.offset = reserve(staging.bytes);
  stagings.push_back(std::move(staging));
}

void Workspace::stage_copies(const Workload& workload, const Kernel& kernel) {
  const Problem& p = workload.problem;
  if (kernel.loading == Loading::kAnyLayout) return;
  const auto consider = [&](const char* name, Member member, DType dtype, const Extents& extents,
                            bool readable = true) {
    const bool has_rows =
        (p.*member).present && extents.token > 0 && extents.head > 0 && p.batch.product() > 0;
    if (!has_rows) return;
    readable &= kernel.loading != Loading::kVectors || (p.*member).is_vectorized(extents.column);
    if (readable && reads_in_place(workload, member, dtype, extents.column)) return;
    stage({Role::kCopy, name, member, dtype, extents}, (p.*member).strides, workload);
  };
  consider("q", &Problem::q, kernel.dtype_of(&Problem::q), p.q_extents());
  if (!p.page_table.present) {
    consider("k", &Problem::k, kernel.dtype_of(&Problem::k), p.k_extents());
    const DType v_dtype = kernel.dtype_of(&Problem::v);
    const bool is_in_copy = p.has_v_dim && has(&Problem::k) &&
                            v_dtype == kernel.dtype_of(&Problem::k) &&
                            p.value_dim * size_of(v_dtype) % kRowAlignment == 0;
    const bool readable = !p.has_v_dim || !has(&Problem::k);  // see `stand_in_for`
    if (!is_in_copy) consider("v", &Problem::v, v_dtype, p.v_extents(), readable);
  }
  consider("dout", &Problem::dout, kernel.dtype, p.out_extents());
  consider("tq", &Problem::tq, kernel.dtype, p.q_extents());
  consider("tk", &Problem::tk, kernel.dtype, p.k_extents());
  consider("tv", &Problem::tv, kernel.dtype, p.v_extents());
  if (kernel.family->packs_bias) return;
  const DType bias_dtype = p.readable_bias_dtype();
  const int64_t vector = kRowAlignment / size_of(bias_dtype);  // it is read in whole ones
  consider("bias", &Problem::bias, bias_dtype,
           {p.batch, p.queries, p.heads, p.flat_bias ? vector : p.keys}, p.keys % vector == 0);
}

void Workspace::stage_sum(const Workload& workload, Member gradient, const Extents& terms) {
  const Problem& p = workload.problem;
  if (!(p.*gradient).present || (p.has_v_dim && gradient == &Problem::dv)) return;
  stage({Role::kSum, "sum", gradient, p.lse.dtype, extents_of_gradient(p, gradient), terms},
        (p.*gradient).strides, workload);
}

void Workspace::stage_remaining_sums(const Workload& workload) {
  if (workload.problem.has_v_dim && !has(&Problem::dk)) stage_sum(workload, &Problem::dk, kOnce);
  if (workload.loops.empty()) return;
  for (const Member gradient : {&Problem::dk, &Problem::dv, &Problem::dsinks, &Problem::dbias}) {
    if (workload.sums_across_launches(gradient) && !has(gradient))
      stage_sum(workload, gradient, kOnce);
  }
}

}  // namespace anyattn::core
