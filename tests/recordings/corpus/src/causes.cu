// Each kernel isolates one cause of time.
#include "common.cuh"

INLINE float total(float value) { return value; }
INLINE float total(float4 value) { return value.x + value.y + value.z + value.w; }
INLINE void keep(float* out, float value) {
  if (value == 12345.678f) *out = value;
}

// Each thread has DEPTH loads in flight. `mask` folds the addresses into a smaller footprint.
template <class T, int DEPTH>
INLINE void read(const T* x, float* out, int rounds, int mask) {
  float sum = 0;
  EACH_ROUND {
    T values[DEPTH];
    UNROLLED(i, DEPTH) values[i] = __ldcg(x + ((((round * gridDim.x + blockIdx.x) * DEPTH + i) * blockDim.x + threadIdx.x) & mask));
    UNROLLED(i, DEPTH) sum += total(values[i]);
  }
  keep(out, sum);
}
#define READ(T, DEPTH) KERNEL read_##T##_##DEPTH(const T* x, float* out, int rounds, int mask) { read<T, DEPTH>(x, out, rounds, mask); }
READ(float, 1) READ(float, 8) READ(float4, 1) READ(float4, 4) READ(float4, 16)

// Passes over one array. With a `shift`, each pass gives a block what another read before.
KERNEL reread(const float4* x, float* out, int n, int rounds, int shift) {
  float sum = 0;
  EACH_ROUND {
#pragma unroll 4
    for (int i = (blockIdx.x + round * shift) % gridDim.x * blockDim.x + threadIdx.x; i < n; i += THREADS_IN_GRID) sum += total(__ldcg(x + i));
  }
  keep(out, sum);
}

// Runs of `lanes` words at random places.
INLINE int run_at(int round, int lanes, int words) {
  return (scramble(X / lanes * 64 + round) * lanes + X % lanes) & words - 1;
}
KERNEL gather_runs(const float* __restrict__ x, float* out, int lanes, int words) {
  float sum = 0;
  UNROLLED(round, 8) sum += x[run_at(round, lanes, words)];
  keep(out, sum);
}
KERNEL scatter_runs(float* x, float* out, int lanes, int words) { UNROLLED(round, 8) x[run_at(round, lanes, words)] = round; }
KERNEL add_runs(float* x, float* out, int lanes, int words) { UNROLLED(round, 8) atomicAdd(x + run_at(round, lanes, words), 1.0f); }
KERNEL count_runs(int* x, float* out, int lanes, int words) {
  int sum = 0;
  UNROLLED(round, 8) sum += atomicAdd(x + run_at(round, lanes, words), 1);
  keep(out, sum);
}
KERNEL add_vector_runs(float4* x, float* out, int lanes, int words) {
  UNROLLED(round, 8) atomicAdd(x + run_at(round, lanes, words / 4), make_float4(1, 1, 1, 1));
}
KERNEL add_double_runs(double* x, float* out, int lanes, int words) { UNROLLED(round, 8) atomicAdd(x + run_at(round, lanes, words / 2), 1.0); }

// Each thread copies a record of `words`, a word at a time.
KERNEL write_records(float* x, int words) {
  for (int i = 0; i < words; i++) x[X * words + i] = i;
}
KERNEL read_records(const float* x, float* out, int words) {
  float sum = 0;
  for (int i = 0; i < words; i++) sum += x[X * words + i];
  keep(out, sum);
}
KERNEL shifted_copy(const float* x, float* y, int from, int to) { UNROLLED(i, 4) y[X + i * THREADS_IN_GRID + to] = x[X + i * THREADS_IN_GRID + from]; }

// A block walks along a band of rows, and reads `lanes` vectors of each at a time.
KERNEL read_band(const float4* x, float* out, int pitch, int lanes) {
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x % lanes; i < pitch; i += lanes) sum += total(__ldcg(x + X / lanes * pitch + i));
  keep(out, sum);
}

// A block loads, then computes, then stores, with barriers between.
KERNEL phases(const float4* __restrict__ x, float4* __restrict__ y, int work, int stores) {
  float4 values[8];
  UNROLLED(i, 8) values[i] = x[(blockIdx.x * 8 + i) * blockDim.x + threadIdx.x];
  float sum = 0;
  UNROLLED(i, 8) sum += total(values[i]);
  sum = block_sum(sum);
  for (int i = 0; i < work; i++) sum = sum * 0.99f + 1;
  if (stores) UNROLLED(i, 8) y[(blockIdx.x * 8 + i) * blockDim.x + threadIdx.x] = {values[i].x * sum, values[i].y, values[i].z, values[i].w};
  keep(&y->x, sum);
}

// A ring of cp.async, with 4 vectors a thread in each stage. Of each row, `lanes` vectors are taken together.
template <int STAGES>
INLINE void ring(const float4* x, float* out, int rounds, int mask, int lanes) {
  extern __shared__ float4 slots[];
  float sum = 0;
#pragma unroll 1
  for (int round = 1 - STAGES; round < rounds; round++) {
    int ahead = round + STAGES - 1;
    if (ahead < rounds) UNROLLED(i, 4) {
      int at = i * blockDim.x + threadIdx.x, row = (blockIdx.x * 4 * blockDim.x + at) / lanes;
      unsigned to = __cvta_generic_to_shared(slots + ahead % STAGES * 4 * blockDim.x + at);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(x + (((row * rounds + ahead) * lanes + at % lanes) & mask)) : "memory");
    }
    asm volatile("cp.async.commit_group;\n\tcp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncthreads();
    if (round >= 0) sum += slots[round % STAGES * 4 * blockDim.x + threadIdx.x].x;
    __syncthreads();
  }
  keep(out, sum);
}
#define RING(STAGES) KERNEL ring_##STAGES(const float4* x, float* out, int rounds, int mask, int lanes) { ring<STAGES>(x, out, rounds, mask, lanes); }
RING(1) RING(2) RING(4) RING(8)

// Vector loads of shared memory, where lanes `/ divisor % modulus` name the vector, among SUMS multiply-adds each.
template <class T, int SUMS>
INLINE void broadcast(float* out, int rounds, int divisor, int modulus) {
  __shared__ T values[1024];
  for (int i = threadIdx.x; i < 1024; i += blockDim.x) values[i] = T{};
  __syncthreads();
  float sums[16] = {}, scale = threadIdx.x;
  const T* own = values + threadIdx.x % 32 / divisor % modulus;
  EACH_ROUND UNROLLED(step, 16) {
    T value = own[(round & 1) * 512 + step * 32];
    UNROLLED(i, SUMS) sums[i] += scale * ((float*)&value)[i % (sizeof(T) / 4)];
  }
  UNROLLED(i, SUMS) keep(out, sums[i]);
}
#define BROADCAST(T, SUMS) KERNEL broadcast_##T##_##SUMS(float* out, int rounds, int divisor, int modulus) { broadcast<T, SUMS>(out, rounds, divisor, modulus); }
BROADCAST(float2, 2) BROADCAST(float4, 4) BROADCAST(float4, 8) BROADCAST(float4, 16)

// An outer product in registers, which asks much of their banks.
template <class T, int N>
INLINE void outer(const T* x, float* out, int rounds) {
  T a[N], b[N], sums[N][N] = {};
  UNROLLED(i, N) a[i] = x[threadIdx.x + i], b[i] = x[threadIdx.x + N + i];
  EACH_ROUND UNROLLED(step, 4) UNROLLED(i, N) UNROLLED(j, N) sums[i][j] += a[(i + step) % N] * b[j];
  UNROLLED(i, N) UNROLLED(j, N) keep(out, sums[i][j]);
}
#define OUTER(T, N) KERNEL outer_##T##_##N(const T* x, float* out, int rounds) { outer<T, N>(x, out, rounds); }
OUTER(float, 4) OUTER(float, 8) OUTER(double, 2) OUTER(double, 6)

// A loop of so many instructions.
template <int COUNT>
INLINE void code(float* out, int rounds) {
  float sums[4] = {1, 2, 3, float(threadIdx.x)};
  EACH_ROUND UNROLLED(i, COUNT / 4) UNROLLED(j, 4) sums[j] = sums[j] * sums[j] + (i + 0.5f);
  keep(out, sums[0] + sums[1] + sums[2] + sums[3]);
}
#define CODE(COUNT) KERNEL code_##COUNT(float* out, int rounds) { code<COUNT>(out, rounds); }
CODE(256) CODE(1024) CODE(4096) CODE(12288)

// A private array, at an index that all lanes share or at each one's own.
KERNEL private_array(float* out, int rounds, int words, int apart) {
  float own[256];
  for (int i = 0; i < words; i++) own[i] = i;
  for (int round = 0; round < rounds; round++) own[scramble(round + X * apart) & words - 1] += 1;
  keep(out, own[rounds & words - 1]);
}

KERNEL grid_barriers(unsigned* arrivals, int rounds) { EACH_ROUND grid_barrier(arrivals); }

// Each block waits for the one `distance` before it.
KERNEL relay(volatile unsigned* stamps, int distance) {
  if (threadIdx.x) return;
  unsigned stamp = stamps[blockIdx.x * 32] + 1;
  if (blockIdx.x >= distance)
    while (stamps[(blockIdx.x - distance) * 32] != stamp) {}
  stamps[blockIdx.x * 32] = stamp;
}

KERNEL locked_sums(int* locks, volatile float* sums, int count) {
  int own = blockIdx.x % count;
  if (threadIdx.x == 0)
    while (atomicCAS(&locks[own * 32], 0, 1)) {}
  __syncthreads();
  sums[own * blockDim.x + threadIdx.x] += 1;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicExch(&locks[own * 32], 0);
}

// Blocks whose work differs: every `period`th has `rounds` loads in a row, and the others an eighth of that.
KERNEL uneven(const float4* x, float* out, int rounds, int period) {
  float sum = 0;
  x += blockIdx.x * rounds * blockDim.x + threadIdx.x;
  if (scramble(blockIdx.x) % period) rounds /= 8;
  EACH_ROUND sum += total(x[round * blockDim.x]);
  keep(out, sum);
}

// One thread keeps `stages` bulk copies in flight.
KERNEL bulk_ring(const char* x, int rounds, int mask, int bytes, int stages) {
  extern __shared__ __align__(128) char chunks[];
  __shared__ uint64_t full[8];
  if (threadIdx.x) return;
  for (int stage = 0; stage < stages; stage++) bar_init(&full[stage], 1);
  bar_publish();
  for (int round = 0; round < rounds + stages; round++) {
    int stage = round & stages - 1;
    if (round >= stages) bar_wait(&full[stage], (round & stages) == 0);
    if (round >= rounds) continue;
    bar_expect(&full[stage], bytes);
    bulk_load(chunks + stage * bytes, x + ((round * gridDim.x + blockIdx.x) * bytes & mask), bytes, &full[stage]);
  }
}

// Hits in the L1, in runs of `lanes` elements that lie `pitch` apart.
template <class T>
INLINE void hits(const T* x, float* out, int rounds, int lanes, int pitch) {
  float sum = 0;
  x += threadIdx.x % 32 / lanes * pitch + threadIdx.x % 32 % lanes;
  EACH_ROUND UNROLLED(i, 8) sum += total(x[(round & 1) * 1024 / sizeof(T) + i * 128 / sizeof(T)]);
  keep(out, sum);
}
#define HITS(T) KERNEL hits_##T(const T* x, float* out, int rounds, int lanes, int pitch) { hits<T>(x, out, rounds, lanes, pitch); }
HITS(float) HITS(float4)

// cp.async of rows of `lanes` pieces, which go to rows `pitch` pieces apart. `same` lanes copy the same source.
#define COPY_ROWS(BYTES, CACHE)                                                                                      \
  KERNEL copy_rows_##BYTES##_##CACHE(const char* x, int rounds, int lanes, int pitch, int same) {                    \
    extern __shared__ __align__(128) char rows[];                                                                    \
    EACH_ROUND {                                                                                                     \
      UNROLLED(i, 4) {                                                                                               \
        int at = i * blockDim.x + threadIdx.x, from = at / same;                                                     \
        unsigned to = __cvta_generic_to_shared(rows + (at / lanes * pitch + at % lanes) * BYTES);                    \
        const char* source = x + ((blockIdx.x * 512 + from / lanes) * 1152 + (round * lanes + from % lanes) * BYTES & 0x7fffff); \
        asm volatile("cp.async." #CACHE ".shared.global [%0], [%1], " #BYTES ";" ::"r"(to), "l"(source) : "memory"); \
      }                                                                                                              \
      asm volatile("cp.async.commit_group;\n\tcp.async.wait_group 3;" ::: "memory");                                 \
    }                                                                                                                \
    asm volatile("cp.async.wait_all;" ::: "memory");                                                                 \
  }
COPY_ROWS(16, cg) COPY_ROWS(16, ca) COPY_ROWS(8, ca) COPY_ROWS(4, ca)

// A warp's lanes add to 32 / `same` words, which lie `pitch` apart.
template <class T>
INLINE void add_same(T* x, int same, int pitch, int words) {
  UNROLLED(round, 8) atomicAdd(x + (scramble(X / 32 * 8 + round) * 32 + X % 32 / same * pitch & words - 1), T(threadIdx.x));
}
#define ADD_SAME(T) KERNEL add_same_##T(T* x, int same, int pitch, int words) { add_same<T>(x, same, pitch, words); }
ADD_SAME(float) ADD_SAME(int)

KERNEL dependent_sums(float* x, int rounds) {
  float value = x[threadIdx.x];
  for (int round = 0; round < rounds; round++) value = fmaf(value, value, 0.25f);
  x[threadIdx.x] = value;
}

INLINE void square(float& value) { asm volatile("fma.rn.f32 %0, %0, %0, 0f3E800000;" : "+f"(value)); }

// A loop of so many dependent instructions, which ends in one taken branch.
#define LOOP(COUNT) KERNEL loop_##COUNT(float* x, int rounds) { \
  float value = x[threadIdx.x];                                 \
  EACH_ROUND UNROLLED(i, COUNT) square(value);                  \
  x[threadIdx.x] = value;                                       \
}
LOOP(4) LOOP(32) LOOP(96) LOOP(192) LOOP(512)

// Eight branches a round, each over so many instructions. A lane runs them if its number is below `lanes`.
#define SKIP(COUNT) KERNEL skip_##COUNT(float* x, int rounds, int lanes, int apart) { \
  float value = x[threadIdx.x];                                                       \
  EACH_ROUND UNROLLED(step, 8) {                                                      \
    if (int(threadIdx.x % 32 * apart) < lanes - (round >> 20) * step) UNROLLED(i, COUNT) square(value); \
    square(value);                                                                    \
  }                                                                                   \
  x[threadIdx.x] = value;                                                             \
}
SKIP(12) SKIP(48) SKIP(160)

// Each block goes over its own `count` places, `pitch` words apart, in order or at random. It shows what the L1 keeps.
KERNEL revisit(const float* x, float* out, int rounds, int count, int pitch, int shuffled) {
  float sum = 0;
  x += blockIdx.x * count * pitch;
  EACH_ROUND {
    int at = round * blockDim.x + threadIdx.x;
    sum += x[(shuffled ? scramble(at) : at) % count * pitch];
  }
  keep(out, sum);
}

// Each thread walks along its own row of each of ARRAYS arrays, with DEPTH words of each in flight.
template <int ARRAYS, int DEPTH>
INLINE void walk(const float* x, float* out, int rounds, int pitch) {
  float sum = 0;
  EACH_ROUND UNROLLED(i, DEPTH) UNROLLED(array, ARRAYS) sum += x[(array * THREADS_IN_GRID + X) * pitch + round * DEPTH + i];
  keep(out, sum);
}
#define WALK(ARRAYS, DEPTH) KERNEL walk_##ARRAYS##_##DEPTH(const float* x, float* out, int rounds, int pitch) { walk<ARRAYS, DEPTH>(x, out, rounds, pitch); }
WALK(1, 1) WALK(1, 4) WALK(2, 1) WALK(2, 4) WALK(4, 4)

// Hits in the L1, at random among `words`.
KERNEL random_hits(const float* x, float* out, int rounds, int words) {
  float sum = 0;
  unsigned at = scramble(X);
  EACH_ROUND UNROLLED(i, 4) sum += x[(at = at * 1664525 + 1013904223) >> 12 & words - 1];
  keep(out, sum);
}
