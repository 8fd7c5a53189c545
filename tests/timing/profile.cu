extern "C" __global__ void copy_strided(const float* in, float* out, int stride) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = in[i * stride];
}

extern "C" __global__ void banks(float* out, int stride, int rounds) {
  __shared__ volatile float held[1024];
  for (int i = threadIdx.x; i < 1024; i += blockDim.x) held[i] = i;
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < rounds; i++) sum += held[(threadIdx.x * stride + i) % 1024];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}

extern "C" __global__ void chain(float* x, int rounds) {
  float v = x[threadIdx.x];
  for (int i = 0; i < rounds; i++) v = fmaf(v, v, 0.25f);
  x[threadIdx.x] = v;
}

extern "C" __global__ void two_ways(float* x, int shift, int rounds) {
  float v = x[threadIdx.x];
  if (threadIdx.x >> shift & 1)
    for (int i = 0; i < rounds; i++) v = fmaf(v, v, 0.25f);
  else
    for (int i = 0; i < rounds; i++) v = fmaf(v, 0.5f, 1.0f);
  x[threadIdx.x] = v;
}

extern "C" __global__ void one_slow_block(float* x, int slow, int rounds) {
  float v = x[threadIdx.x];
  for (int i = 0; i < (blockIdx.x == slow ? rounds : 1); i++) v = fmaf(v, v, 0.25f);
  x[threadIdx.x] = v;
}

// Block b reads the tile (b / repeat) % tiles, of 64 KB.
extern "C" __global__ void read_tiles(const float4* x, float* out, int repeat, int tiles) {
  const float4* tile = x + blockIdx.x / repeat % tiles * 4096;
  float sum = 0;
  for (int i = threadIdx.x; i < 4096; i += blockDim.x) sum += tile[i].x + tile[i].y + tile[i].z + tile[i].w;
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}

__device__ int launches;

extern "C" __global__ void leave_marks(int* data, int* counter, int** kept, int bad) {
  data[blockIdx.x * blockDim.x + threadIdx.x] += 1;
  atomicAdd(counter, 1);
  if (threadIdx.x == 0) {
    launches += 1;
    kept[blockIdx.x] = (int*)malloc(64);
    printf("block %d\n", blockIdx.x);
    if (blockIdx.x == bad) data[1 << 28] = 0;
  }
}

// Each block waits for the next one.
extern "C" __global__ void relay(volatile int* flags) {
  if (threadIdx.x == 0) {
    if (blockIdx.x + 1 < gridDim.x)
      while (!flags[blockIdx.x + 1]) {}
    flags[blockIdx.x] = 1;
  }
}

extern "C" __global__ void work_queue(float* x, int* next, int tasks, int rounds) {
  __shared__ int task;
  for (;;) {
    if (threadIdx.x == 0) task = atomicAdd(next, 1);
    __syncthreads();
    int mine = task;
    if (mine >= tasks) return;
    float v = x[mine * 32 + threadIdx.x];
    for (int i = 0; i < rounds; i++) v = fmaf(v, v, 0.25f);
    x[mine * 32 + threadIdx.x] = v;
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(1024, 2) spilling(float* x, int rounds) {
  float v[48];
#pragma unroll
  for (int i = 0; i < 48; i++) v[i] = x[i * 32 + threadIdx.x];
#pragma unroll 1
  for (int round = 0; round < rounds; round++)
#pragma unroll
    for (int i = 0; i < 48; i++) v[i] = fmaf(v[i], v[(i + 7) % 48], v[(i + 19) % 48]);
#pragma unroll
  for (int i = 0; i < 48; i++) x[i * 32 + threadIdx.x] = v[i];
}

extern "C" __global__ void fill_strided(float* y, int stride) { y[(blockIdx.x * blockDim.x + threadIdx.x) * stride] = 1; }

extern "C" __global__ void tally(const int* places, float* y) {
  __shared__ float bins[32];
  bins[threadIdx.x] = 0;
  for (int i = 0; i < 64; i++) atomicAdd(&bins[places[threadIdx.x]], 1.0f);
  y[threadIdx.x] = bins[threadIdx.x];
}

__constant__ float TABLE[128];

extern "C" __global__ void constants(float* x, int mask) {
  float v = 0;
  for (int i = 0; i < 64; i++) v += TABLE[i + (threadIdx.x & mask)];
  x[threadIdx.x] = v;
}

extern "C" __global__ void first_thread_stores(float* x) {
  if (threadIdx.x == 0) *x = 1;
}

extern "C" __global__ void two_phases(float* x, int stride, int rounds, int trips) {
  __shared__ volatile float held[1024];
  float sum = 0;
  for (int i = 0; i < trips; i++) sum += x[i * 128 + threadIdx.x];
  for (int round = 0; round < rounds; round++) {
    for (int i = 0; i < trips / 8; i++) sum += held[(threadIdx.x * stride + i) % 1024];
    __syncthreads();
  }
  x[threadIdx.x] = sum;
}

extern "C" __global__ void store_then_gather(int* written, const int* read, float* x) {
  written[threadIdx.x] = 8 * threadIdx.x;
  __syncthreads();
  x[0] = x[read[63 - threadIdx.x]];
}

// Eight branches a round, each around twelve multiply-adds that the first `lanes` lanes do.
extern "C" __global__ void skip(float* x, int rounds, int lanes) {
  float v = x[threadIdx.x];
#pragma unroll 1
  for (int round = 0; round < rounds; round++)
#pragma unroll
    for (int step = 0; step < 8; step++) {
      if (int(threadIdx.x) < lanes - (round >> 20) * step)
#pragma unroll
        for (int i = 0; i < 12; i++) asm volatile("fma.rn.f32 %0, %0, %0, 0f3E800000;" : "+f"(v));
      asm volatile("fma.rn.f32 %0, %0, %0, 0f3E800000;" : "+f"(v));
    }
  x[threadIdx.x] = v;
}

extern "C" __global__ void polynomial(float* x, const float* coefficients, int first) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int power = 0; power < 16; power++) sum = sum * x[i] + coefficients[first + power];
  x[i] = sum;
}
