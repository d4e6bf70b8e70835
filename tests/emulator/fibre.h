// Threads of control that take turns on one thread of the system.
//
// A wave switches 64 times for each MFMA, so this is the emulator's inner loop. swapcontext makes a
// system call, and would be a hundred times slower.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

#ifndef __x86_64__
#error "The emulator switches stacks in x86-64 assembly."
#endif

extern "C" void anyattn_switch_stacks(void** save, void* load);
asm(R"(
  .text
anyattn_switch_stacks:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
)");

namespace anyattn::emulator {

/// Until it is given a body, it stands for the system's thread.
class Fibre {
 public:
  [[nodiscard]] bool has_body() const { return stack_ != nullptr; }

  /// The body never returns. `colour` keeps the stacks out of each other's lines in the caches.
  void set_body(void (*body)(), size_t colour) {
    constexpr size_t kBytes = 1 << 20, kGuard = 1 << 16, kSavedRegisters = 6;
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, kGuard, PROT_NONE) != 0) throw std::bad_alloc();
    std::byte* top = static_cast<std::byte*>(memory) + kBytes - 16 - colour % 64 * 1088;
    *reinterpret_cast<void (**)()>(top) = body;
    stack_ = top - kSavedRegisters * sizeof(void*);
  }

  void switch_to(const Fibre& other) {
    if (&other != this) anyattn_switch_stacks(&stack_, other.stack_);
  }

 private:
  void* stack_ = nullptr;
};

}  // namespace anyattn::emulator
