#include "waves.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "fibre.h"

namespace anyattn::emulator {

Place place;

namespace {

constexpr uint32_t kLanes = 64, kMostWaves = 16, kSide = 16;

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "emulator: %s, in wave %u of block %u.\n", what, place.thread.x / kLanes,
               place.block.x);
  std::abort();
}

/// An instruction that lanes execute together, once the `active` ones have all reached it.
using Joint = void (*)(uint64_t active);

/// Each has a bit for each lane. Lanes that are in none have left the kernel.
struct Wave {
  uint64_t ready, at_joint, at_barrier;
};

class Block {
 public:
  void run(Kernel kernel, void** arguments) {
    const uint32_t threads = place.block_size.x;
    kernel_ = kernel, arguments_ = arguments;
    wave_count_ = (threads + kLanes - 1) / kLanes, turn_ = 0;
    for (uint32_t i = 0; i < wave_count_; ++i)
      waves_[i] = {UINT64_MAX >> (kLanes - std::min(threads - i * kLanes, kLanes)), 0, 0};
    for (uint32_t i = 0; i < threads; ++i) {
      if (!fibres_[i].has_body()) fibres_[i].set_body(serve, i);
    }
    host_.switch_to(next());
  }

  void join(Joint joint) {
    if (wave().at_joint != 0 && joint != joint_) fail("lanes wait at different instructions");
    joint_ = joint;
    wave().at_joint |= own_bit();
    pass();
  }

  void wait_at_barrier() {
    wave().at_barrier |= own_bit();
    pass();
  }

 private:
  static void serve();
  static bool reversed() { return (place.block.x + place.block.y) % 2 == 1; }
  static uint64_t own_bit() { return uint64_t{1} << place.thread.x % kLanes; }

  [[nodiscard]] uint32_t wave_index() const { return reversed() ? wave_count_ - 1 - turn_ : turn_; }
  Wave& wave() { return waves_[wave_index()]; }

  void pass() {
    Fibre& mine = fibres_[place.thread.x];
    mine.switch_to(next());
  }

  Fibre& next() {
    while (wave().ready == 0) {
      if (wave().at_joint != 0) {
        joint_(wave().at_joint);
        wave().ready = std::exchange(wave().at_joint, 0);
      } else if (++turn_ == wave_count_ && !open_barrier()) {
        return host_;
      }
    }
    uint64_t& ready = wave().ready;
    const int lane = reversed() ? 63 - std::countl_zero(ready) : std::countr_zero(ready);
    ready ^= uint64_t{1} << lane;
    place.thread.x = wave_index() * kLanes + lane;
    return fibres_[place.thread.x];
  }

  /// Returns whether any thread was waiting.
  bool open_barrier() {
    uint64_t any = 0;
    for (uint32_t i = 0; i < wave_count_; ++i)
      any |= waves_[i].ready = std::exchange(waves_[i].at_barrier, 0);
    turn_ = 0;
    return any != 0;
  }

  Kernel kernel_ = nullptr;
  void** arguments_ = nullptr;
  Joint joint_ = nullptr;
  uint32_t wave_count_ = 0, turn_ = 0;
  Wave waves_[kMostWaves]{};
  Fibre host_, fibres_[kMostWaves * kLanes];
} block;

void Block::serve() {
  while (true) {
    block.kernel_(block.arguments_);
    block.pass();
  }
}

// The running wave's operands and results. A lane takes its result before it gives the next.
uint32_t words[kLanes], sources[kLanes];
uint64_t results[kLanes];
Four<float> a_terms[kLanes], b_terms[kLanes], sums[kLanes];

uint32_t own_lane() { return place.thread.x % kLanes; }

uint64_t exchange(uint32_t word, Joint joint) {
  words[own_lane()] = word;
  block.join(joint);
  return results[own_lane()];
}

/// The layouts are those in cuda/amd/intrinsics.cuh.
template <uint32_t kTerms>
void multiply(uint64_t active) {
  if (active != UINT64_MAX) fail("an MFMA lacks some lanes");
  float b[4 * kTerms][kSide];
  for (uint32_t k = 0; k < 4 * kTerms; ++k) {
    for (uint32_t j = 0; j < kSide; ++j) b[k][j] = b_terms[kSide * (k / kTerms) + j][k % kTerms];
  }
  for (uint32_t i = 0; i < kSide; ++i) {
    float row[kSide] = {};
    for (uint32_t k = 0; k < 4 * kTerms; ++k) {
      const float a = a_terms[kSide * (k / kTerms) + i][k % kTerms];
#pragma omp simd
      for (uint32_t j = 0; j < kSide; ++j) row[j] += a * b[k][j];
    }
    for (uint32_t j = 0; j < kSide; ++j) sums[kSide * (i / 4) + j][i % 4] += row[j];
  }
}

template <uint32_t kTerms>
Four<float> mfma(Four<float> a, Four<float> b, Four<float> c) {
  a_terms[own_lane()] = a, b_terms[own_lane()] = b, sums[own_lane()] = c;
  block.join(multiply<kTerms>);
  return sums[own_lane()];
}

/// Terms under `normal` are subnormal in their own type.
template <class T, class Widen>
Four<float> widened(Four<T> terms, float normal, Widen widen) {
  const float least = place.flushes_subnormals ? normal : 0;
  Four<float> wide{};
#pragma omp simd
  for (size_t i = 0; i < 4; ++i) {
    const float x = widen(terms[i]);
    wide[i] = std::abs(x) < least ? 0 : x;
  }
  return wide;
}

}  // namespace

void run_block(Kernel kernel, void** arguments) { block.run(kernel, arguments); }

void sync_block() { block.wait_at_barrier(); }

void sync_wave() {
  block.join([](uint64_t) {});
}

uint32_t read_lane(uint32_t word, int lane) {
  sources[own_lane()] = lane;
  return exchange(word, [](uint64_t active) {
    for (uint32_t i = 0; i < kLanes; ++i) {
      if ((active >> i & 1) == 0) continue;
      if (sources[i] >= kLanes || (active >> sources[i] & 1) == 0) fail("a shuffle lacks its lane");
      results[i] = words[sources[i]];
    }
  });
}

int read_first_lane(int value) {
  return static_cast<int>(exchange(
      value, [](uint64_t active) { std::ranges::fill(results, words[std::countr_zero(active)]); }));
}

uint64_t ballot(bool holds) {
  return exchange(holds ? 1 : 0, [](uint64_t active) {
    uint64_t votes = 0;
    for (uint32_t i = 0; i < kLanes; ++i) votes |= uint64_t{words[i] & 1} << i;
    std::ranges::fill(results, votes & active);
  });
}

Four<float> mfma_fp16(Four<_Float16> a, Four<_Float16> b, Four<float> c) {
  const auto widen = [](_Float16 x) { return static_cast<float>(x); };
  return mfma<4>(widened(a, 0x1p-14F, widen), widened(b, 0x1p-14F, widen), c);
}

Four<float> mfma_bf16(Four<int16_t> a, Four<int16_t> b, Four<float> c) {
  const auto widen = [](uint16_t x) { return std::bit_cast<float>(uint32_t{x} << 16); };
  return mfma<4>(widened(a, 0x1p-126F, widen), widened(b, 0x1p-126F, widen), c);
}

Four<float> mfma_float(float a, float b, Four<float> c) { return mfma<1>({a}, {b}, c); }

}  // namespace anyattn::emulator
