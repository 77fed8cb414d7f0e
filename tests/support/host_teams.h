// Runs one block of a row kernel on the CPU. Its threads are coroutines that take turns from the last to the first,
// and each runs until the next barrier or shuffle.

inline ucontext_t team_scheduler, team_threads[256];
inline void (*team_body)(void**);
inline void** team_arguments;
inline int team_running;

inline void team_barrier() { swapcontext(&team_threads[threadIdx.x], &team_scheduler); }

template <typename T> T team_shuffle(T value, int distance) {
  static T shown[256];
  shown[threadIdx.x] = value;
  team_barrier();
  value = shown[threadIdx.x ^ distance];
  team_barrier();
  return value;
}

inline void run_block(void (*body)(void**), void** arguments, int threads) {
  static char stacks[256][1 << 14];
  team_body = body, team_arguments = arguments, blockDim.x = team_running = threads;
  for (int k = 0; k < threads; ++k) {
    getcontext(&team_threads[k]);
    team_threads[k].uc_stack = {stacks[k], 0, sizeof stacks[k]}, team_threads[k].uc_link = &team_scheduler;
    makecontext(&team_threads[k], [] { team_body(team_arguments), --team_running; }, 0);
  }
  while (team_running)
    for (threadIdx.x = threads; threadIdx.x--;) swapcontext(&team_scheduler, &team_threads[threadIdx.x]);
  threadIdx.x = 0, blockDim.x = 1;
}

#undef __shared__
#undef __syncthreads
#undef __syncwarp
#undef __shfl_xor_sync
#define __shared__ static
#define __syncthreads team_barrier
#define __syncwarp team_barrier
#define __shfl_xor_sync(mask, value, distance) team_shuffle(value, distance)
