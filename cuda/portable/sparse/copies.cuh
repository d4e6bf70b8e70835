// The loaders' copies, for rows and columns that a job lists one by one.
#pragma once

#include "portable/loaders.cuh"
#include "portable/sparse/config.cuh"

namespace anyattn::portable {

template <class Config>
class ListedCopies : public Copies<Config> {
  using Base = Copies<Config>;
  using T = typename Config::T;

 public:
  ANYATTN_DEVICE ListedCopies(const typename Config::Params& p, const typename Config::Job& job)
      : Base(p, job), job_(job) {}

 protected:
  using Base::p_;

  ANYATTN_DEVICE void copy_rows(auto& to, Part part, int first = 0) const {
    gather(to, part, Config::kOfKeys, job_.rows.at, job_.sequence.columns.first, first);
  }
  ANYATTN_DEVICE void copy_rows(typename Base::HeldRows& to) const {
    copy_rows(to.qk, kQk);
    if constexpr (Config::kNeedsDs) copy_rows(to.v_do, kVDo);
  }
  ANYATTN_DEVICE void copy_columns(auto& to, Part part, int block, int first = 0) const {
    gather(to, part, !Config::kOfKeys, job_.columns(block).at, job_.sequence.rows.first, first);
  }

  ANYATTN_DEVICE void copy_row_lse_delta(typename Base::LseDelta& to) const {
    if constexpr (!Config::kOfKeys) gather(to, job_.rows.at, job_.sequence.columns.first);
  }
  ANYATTN_DEVICE void copy_column_lse_delta(typename Base::LseDelta& to, int block) const {
    if constexpr (Config::kOfKeys) gather(to, job_.columns(block).at, job_.sequence.rows.first);
  }

 private:
  /// Padding, and what lies past the head's end, become zeros.
  template <class Tile>
  ANYATTN_DEVICE void gather(Tile& to, Part part, bool keys, const Token* tokens, int first_token,
                             int first) const {
    constexpr int kAcross = Tile::kRowBytes / 16, kDown = Config::kThreads / kAcross;
    static_assert(Tile::kRows % kDown == 0);
    const core::Operand& tensor = attention::tensor_of(p_.problem, keys, part);
    const int row = threadIdx.x / kAcross;
    const int column = threadIdx.x % kAcross * (Tile::kPanelColumns / kAcross);
    const int width = attention::width_of(p_.problem, part) - first - column;
    const T* start = tensor.row_of<const T>(job_.results.batch, first_token, 0) + first + column;
    const auto cursor = to.cursor(row, column);
#pragma unroll
    for (int down = 0; down < Tile::kRows; down += kDown) {
      const Token token = tokens[row + down];
      const T* from = start + offset_of(token, tensor);
#pragma unroll
      for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns)
        isa::copy_16(cursor.at(down, across), from + across, token.index >= 0 && across < width);
    }
  }

  template <int kCount>
  ANYATTN_DEVICE void gather(attention::LseDelta (&to)[kCount], const Token* tokens,
                             int first_token) const {
    if (threadIdx.x >= kCount) return;
    const core::Operand& tensor = p_.problem.lse_delta;
    const Token token = tokens[threadIdx.x];
    isa::copy_16(
        isa::shared_address(&to[threadIdx.x]),
        tensor.row_of<float>(job_.results.batch, first_token, 0) + offset_of(token, tensor),
        token.index >= 0);
  }

  /// Unsigned factors halve the multiplications.
  ANYATTN_DEVICE static int64_t offset_of(Token token, const core::Operand& tensor) {
    return static_cast<uint32_t>(token.index) * static_cast<uint64_t>(tensor.strides.token) +
           static_cast<uint32_t>(token.head) * static_cast<uint64_t>(tensor.strides.head);
  }

  const typename Config::Job& job_;
};

}  // namespace anyattn::portable
