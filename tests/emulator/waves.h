// Runs a grid of 64-lane wavefronts on the host: one block at a time, and a fibre for each thread.
//
// A lane runs until it needs the others, and a wave until the block's barrier. Odd blocks take both
// in reverse, so a missing barrier has a reader run before its writer in one or the other.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyattn::emulator {

struct Index {
  uint32_t x, y;
};

/// Of the thread that is running.
struct Place {
  Index thread, block, block_size, grid_size;
  std::byte* shared_memory;
  bool flushes_subnormals;
};
extern Place place;

using Kernel = void (*)(void** arguments);

/// Runs the block that `place` names.
void run_block(Kernel kernel, void** arguments);

template <class T>
using Four = std::array<T, 4>;

// Each returns once all the wave's lanes have called it, or left, or reached a barrier.
uint32_t read_lane(uint32_t word, int lane);
int read_first_lane(int value);
uint64_t ballot(bool holds);
void sync_wave();
Four<float> mfma_fp16(Four<_Float16> a, Four<_Float16> b, Four<float> c);
Four<float> mfma_bf16(Four<int16_t> a, Four<int16_t> b, Four<float> c);
Four<float> mfma_float(float a, float b, Four<float> c);

void sync_block();

}  // namespace anyattn::emulator
