// Fills in a sparse backward kernel's job: which tokens its rows and columns are, and which of them
// see each other.
#pragma once

#include "portable/sparse/config.cuh"

namespace anyattn::portable {

template <class Config>
class Listing {
  static constexpr bool kOfKeys = Config::kOfKeys;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;

 public:
  ANYATTN_DEVICE Listing(const typename Config::Params& p, typename Config::Job& job)
      : p_(p), job_(job) {}

  /// The whole CTA starts on one of its tile's sources. Returns the number of blocks of columns.
  /// The last of them is listed.
  ANYATTN_DEVICE int open(uint32_t source) const {
    if (kOfKeys) __syncthreads();
    if (threadIdx.x == 0) kOfKeys ? find_keys(source) : find_queries();
    __syncthreads();
    const int blocks = isa::uniform(core::ceil_div<uint32_t>(places(), kColumns));
    if (blocks == 0) return 0;
    if (threadIdx.x < kRows) list_row(threadIdx.x);
    if (kOfKeys && core::masks_only_keys(p_.problem)) __syncthreads();
    list_columns(blocks - 1);
    __syncthreads();
    return blocks;
  }

  /// A barrier must follow before they are read.
  ANYATTN_DEVICE void list_columns(int block) const {
    const uint32_t i = threadIdx.x;
    if (block < 0 || i >= kColumns) return;
    const uint32_t place = block * kColumns + i;
    Column column = kOfKeys ? query_at(place) : key_at(place);
    if (column.seen_by == 0) column.token.index = Token::kNone;
    auto& columns = job_.listed[block % job_.kListed];
    columns.at[i] = column.token;
    // Rows that have no results need no mask.
    columns.seen_by[i] = column.seen_by | attention::bits_of({job_.results.rows, 64});
    if (kOfKeys) columns.slopes[i] = slope_of(column.token);
  }

 private:
  struct Column {
    Token token;
    uint64_t seen_by;
  };

  ANYATTN_DEVICE void find_keys(uint32_t index) const {
    const core::Problem& p = p_.problem;
    const auto tile = p_.lists.locate(p_.first_tile + blockIdx.x, p);
    job_.results.rows = job_.places = job_.hidden_rows[0] = job_.hidden_rows[1] = 0;
    if (tile.keys.empty()) return;
    const auto source = p_.lists.source(tile, index, p);
    job_.sequence = p.sequence(core::Side::kQueries, source.batch);
    job_.results = {source.batch,    job_.sequence.columns.first, tile.kv_head, {}, tile.keys.begin,
                    tile.keys.size()};
    job_.column_head = source.first_head;
    job_.first_item = source.run.begin;
    job_.places = (source.run.end - source.run.begin) * p_.list_rows.value();
  }

  ANYATTN_DEVICE void find_queries() const {
    const core::Problem& p = p_.problem;
    const uint32_t list = blockIdx.x / p_.tiles_per_list, block = list % p_.query_blocks;
    const uint32_t set = list / p_.query_blocks, sequence = set / p_.head_sets;
    const int32_t share = p_.lists.share.value(), head = set % p_.head_sets * share;
    core::Batch batch{sequence / p_.batch_inner, sequence % p_.batch_inner};
    if (p.varlen(core::Side::kQueries)) {
      batch = {0, attention::last_where(p.batch.inner, [&](uint32_t i) {
                 return p.cu_seqlens_q.integer({}, i, 0) <= block;
               })};
    }
    job_.sequence = p.sequence(core::Side::kKeys, batch);
    core::TokenRange& queries = job_.sequence.columns;
    int32_t query = block * p.lists.query_block.value();
    if (query < queries.first || query - queries.first >= queries.size)  // in a gap
      queries = {query, 1}, job_.sequence.band = {};
    query -= queries.first;
    const int32_t first = blockIdx.x % p_.tiles_per_list * kRows;
    const int32_t rows = min(p_.list_rows.value(), (queries.size - query) * share);
    job_.results = {batch,          queries.first,         head,
                    p_.lists.share, query * share + first, min(rows - first, kRows)};
    job_.column_head = head / static_cast<uint32_t>(p.group_size());
    job_.list = attention::KeyList::of(p, batch, block, head);
  }

  /// A list's last entries are often empty, or hidden, and are then left out. All lanes must ask.
  ANYATTN_DEVICE uint32_t places() const {
    if (kOfKeys) return job_.places;
    const attention::PackedRows& rows = job_.results;
    if (rows.rows <= 0) return 0;
    const Span seen = job_.sequence.band.transposed().seen_by_any(
        {rows.query_of(0), rows.query_of(rows.rows - 1) + 1});
#pragma unroll 1
    for (int end = seen.empty() ? 0 : p_.problem.lists.length; end > 0; end -= isa::kLanes) {
      const int key = job_.list.first_key(end - 1 - isa::lane_index(), p_.problem);
      if (const isa::Lanes found = isa::ballot(key >= 0 && key < seen.end))
        return (end - isa::first_lane(found)) * p_.key_block.value();
    }
    return 0;
  }

  ANYATTN_DEVICE void list_row(int i) const {
    const attention::PackedRows& rows = job_.results;
    Token token{rows.query_of(i), rows.head_of(i)};
    if (i >= rows.rows || !job_.sequence.band.columns().contains(token.index))
      token.index = Token::kNone;
    job_.rows.at[i] = token;
    if (!kOfKeys) job_.rows.slopes[i] = slope_of(token);
    if (kOfKeys && token.index >= 0 && is_masked(token.index))
      atomicOr(&job_.hidden_rows[i / 32], 1U << i % 32);
  }

  ANYATTN_DEVICE Column key_at(uint32_t place) const {
    const int first = job_.list.first_key(place / p_.key_block, p_.problem);
    const int key = first + place % p_.key_block;
    if (first < 0 || !job_.sequence.band.rows().contains(key) || is_masked(key)) return {};
    return {{key, job_.column_head}, rows_of(seen_by(key))};
  }

  ANYATTN_DEVICE Column query_at(uint32_t place) const {
    const core::Problem& p = p_.problem;
    if (place >= job_.places) return {};
    const uint32_t* item = p_.lists.item(job_.first_item + place / p_.list_rows);
    const uint32_t row = place % p_.list_rows;
    const int query = item[0] * p.lists.query_block.value() + row / p_.lists.share;
    uint64_t named = item[1] & ~job_.hidden_rows[0];
    if (kRows > 32) named |= uint64_t{item[2] & ~job_.hidden_rows[1]} << 32;
    if (!job_.sequence.band.rows().contains(query)) return {};
    Span keys = seen_by(query);
    if (p.has_key_range())
      keys = keys & p.key_range(job_.results.batch, job_.sequence.rows.first + query);
    return {{query, static_cast<int>(job_.column_head + row % p_.lists.share)},
            named & rows_of(keys)};
  }

  /// The other side's tokens that a column sees.
  ANYATTN_DEVICE Span seen_by(int column) const {
    const Span seen = job_.sequence.band.seen_by(column);
    return p_.problem.chunk == 0 ? seen : seen & job_.sequence.chunks.seen_by(column);
  }

  ANYATTN_DEVICE uint64_t rows_of(Span tokens) const {
    if (tokens.empty()) return 0;
    const attention::PackedRows& rows = job_.results;
    const int each = kOfKeys ? 1 : rows.group.value();
    return attention::bits_of(
        {tokens.begin * each - rows.first, min(tokens.end * each - rows.first, rows.rows)});
  }

  ANYATTN_DEVICE bool is_masked(int key) const {
    const core::Operand& mask = p_.problem.mask;
    return core::masks_only_keys(p_.problem) &&
           mask.row_of<const uint8_t>(job_.results.batch, 0, 0)[key * mask.strides.column] == 0;
  }

  ANYATTN_DEVICE float slope_of(Token query) const {
    const core::Operand& slopes = p_.problem.alibi_slopes;
    if (!slopes.present || query.index < 0) return 0;
    return attention::real_of(slopes, job_.results.batch, query.head);
  }

  const typename Config::Params& p_;
  typename Config::Job& job_;
};

}  // namespace anyattn::portable
