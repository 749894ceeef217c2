// The scheduler of emulator.h's fibers.

#include "emulator.h"

Place threadIdx, blockIdx, gridDim;

namespace {

constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 16;
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
State states[MOST_THREADS];
unsigned long long offered[MOST_THREADS];
void (*entry)(const long long*);
const long long* arguments;

void thread_main();

}  // namespace

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)
// The C library's switch makes a system call each time, which would take most of the tests' time.
extern "C" void switch_stacks(void** from, void* to);
asm(".text\n.globl switch_stacks\n.hidden switch_stacks\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");
static void *fibers[MOST_THREADS], *scheduler;
static void prepare(int thread) {
  void** top = (void**)(stacks[thread] + STACK_BYTES) - 2;
  *top = (void*)thread_main;
  fibers[thread] = top - 6;
}
static void resume(int thread) { switch_stacks(&scheduler, fibers[thread]); }
static void suspend(int thread) { switch_stacks(&fibers[thread], scheduler); }
#else
#include <ucontext.h>
static ucontext_t fibers[MOST_THREADS], scheduler;
static void prepare(int thread) {
  getcontext(&fibers[thread]);
  fibers[thread].uc_stack.ss_sp = stacks[thread];
  fibers[thread].uc_stack.ss_size = STACK_BYTES;
  makecontext(&fibers[thread], thread_main, 0);
}
static void resume(int thread) { swapcontext(&scheduler, &fibers[thread]); }
static void suspend(int thread) { swapcontext(&fibers[thread], &scheduler); }
#endif

namespace {

void wait_as(State state) {
  states[threadIdx.x] = state;
  suspend(threadIdx.x);
}

void thread_main() {
  entry(arguments);
  wait_as(DONE);
}

int nth(int turn, int count, bool descending) { return descending ? count - 1 - turn : turn; }

// Runs a warp as far as it can go without the others. False if its threads part ways.
bool run_warp(int first, bool descending) {
  do {
    for (int turn = 0; turn < WARP; ++turn) resume(threadIdx.x = first + nth(turn, WARP, descending));
    for (int lane = 1; lane < WARP; ++lane)
      if (states[first + lane] != states[first]) return false;
  } while (states[first] == AT_WARP_BARRIER);
  return true;
}

bool run_block(int threads, bool descending) {
  for (int thread = 0; thread < threads; ++thread) prepare(thread);
  do {
    for (int turn = 0; turn < threads / WARP; ++turn)
      if (!run_warp(WARP * nth(turn, threads / WARP, descending), descending)) return false;
    for (int first = WARP; first < threads; first += WARP)
      if (states[first] != states[0]) return false;
  } while (states[0] != DONE);
  return true;
}

}  // namespace

void __syncthreads() { wait_as(AT_BLOCK_BARRIER); }
void __syncwarp() { wait_as(AT_WARP_BARRIER); }

unsigned long long exchange(unsigned long long bits, int distance) {
  offered[threadIdx.x] = bits;
  __syncwarp();
  bits = offered[threadIdx.x ^ distance];
  __syncwarp();
  return bits;
}

float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

// False if some threads wait at a barrier that others never reach.
extern "C" bool run_grid(void (*kernel)(const long long*), const long long* values, int blocks,
                         int threads, bool descending) {
  entry = kernel, arguments = values, gridDim.x = blocks;
  for (int turn = 0; turn < blocks; ++turn) {
    blockIdx.x = nth(turn, blocks, descending);
    if (!run_block(threads, descending)) return false;
  }
  return true;
}
