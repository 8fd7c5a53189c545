// Images, signals, codes and small simulations. All are held out.
#include "common.cuh"

INLINE unsigned rotated(unsigned x, int by) { return __funnelshift_r(x, x, by); }

// SHA-256's rounds over `chunks` of 64 bytes for each thread.
KERNEL hash_messages(const uint4* text, const unsigned* __restrict__ keys, uint4* digests, int chunks) {
  unsigned state[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  for (int chunk = 0; chunk < chunks; chunk++) {
    unsigned w[16], v[8];
    UNROLLED(i, 4) ((uint4*)w)[i] = text[(X * chunks + chunk) * 4 + i];
    UNROLLED(i, 8) v[i] = state[i];
    UNROLLED(i, 64) {
      unsigned p = w[i + 1 & 15], q = w[i + 14 & 15], a = v[0], e = v[4];
      if (i >= 16) w[i & 15] += (rotated(p, 7) ^ rotated(p, 18) ^ p >> 3) + w[i + 9 & 15] + (rotated(q, 17) ^ rotated(q, 19) ^ q >> 10);
      unsigned t = v[7] + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + (e & v[5] ^ ~e & v[6]) + keys[i] + w[i & 15];
      unsigned u = (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + (a & v[1] ^ a & v[2] ^ v[1] & v[2]);
      UNROLLED(j, 7) v[7 - j] = v[6 - j];
      v[4] += t, v[0] = t + u;
    }
    UNROLLED(i, 8) state[i] += v[i];
  }
  UNROLLED(i, 2) digests[2 * X + i] = ((uint4*)state)[i];
}

// AES's rounds by table, which has `copies` copies to spread it over the banks.
KERNEL encrypt(const uint4* text, const unsigned* table, uint4* out, int n, int copies) {
  extern __shared__ unsigned rows[];
  for (int i = threadIdx.x; i < 256 * copies; i += blockDim.x) rows[i] = table[i / copies];
  __syncthreads();
  const unsigned* own = rows + threadIdx.x % copies;
  for (int at = X; at < n; at += THREADS_IN_GRID) {
    uint4 block = text[at];
    unsigned s[4] = {block.x, block.y, block.z, block.w};
    UNROLLED(round, 10) {
      unsigned t[4] = {};
      UNROLLED(i, 4) UNROLLED(j, 4) t[i] ^= rotated(own[(s[i + j & 3] >> 8 * j & 255) * copies], 8 * j);
      UNROLLED(i, 4) s[i] = t[i] ^ 0x9e3779b9u * (round * 4 + i);
    }
    out[at] = {s[0], s[1], s[2], s[3]};
  }
}

KERNEL checksum_packets(const unsigned* packets, const unsigned* __restrict__ table, unsigned* out, int words) {
  unsigned crc = ~0u;
  for (int i = 0; i < words; i++) {
    crc ^= packets[X * words + i];
    UNROLLED(j, 4) crc = table[crc & 255] ^ crc >> 8;
  }
  out[X] = ~crc;
}

KERNEL median_filter(const unsigned short* image, unsigned short* out, int size) {
  int v[9];
  UNROLLED(i, 9) v[i] = image[min(max(Y + i / 3 - 1, 0), size - 1) * size + min(max(X + i % 3 - 1, 0), size - 1)];
  UNROLLED(i, 5) UNROLLED(j, 8 - i) {
    int low = min(v[j], v[j + 1]);
    v[j + 1] = max(v[j], v[j + 1]), v[j] = low;
  }
  out[Y * size + X] = v[4];
}

KERNEL bilateral(const float* __restrict__ image, float* out, int size, int radius) {
  float centre = image[Y * size + X], sum = 0, weights = 0;
  for (int dy = -radius; dy <= radius; dy++)
    for (int dx = -radius; dx <= radius; dx++) {
      float value = image[min(max(Y + dy, 0), size - 1) * size + min(max(X + dx, 0), size - 1)];
      float weight = __expf(-0.1f * (dx * dx + dy * dy) - 2 * (value - centre) * (value - centre));
      sum += weight * value, weights += weight;
    }
  out[Y * size + X] = sum / weights;
}

// The cosine transform of 8 x 8 tiles, in blocks that are eight threads high.
KERNEL cosine_tiles(const float* image, const float* __restrict__ basis, short* out, int size) {
  __shared__ float tile[8][129], half[8][129];
  int x = threadIdx.x, y = threadIdx.y;
  tile[y][x] = image[Y * size + X];
  __syncthreads();
  float sum = 0;
  UNROLLED(i, 8) sum += basis[y * 8 + i] * tile[i][x];
  half[y][x] = sum, sum = 0;
  __syncthreads();
  UNROLLED(i, 8) sum += basis[x % 8 * 8 + i] * half[y][x / 8 * 8 + i];
  out[Y * size + X] = __float2int_rn(sum * 16);
}

// Stereo matching, by sums of absolute differences over 5 x 5 pixels of four channels.
KERNEL disparity(const unsigned* __restrict__ left, const unsigned* __restrict__ right, unsigned char* out, int size, int shifts) {
  unsigned best = ~0u;
  for (int shift = 0; shift < shifts; shift++) {
    unsigned cost = 0;
    UNROLLED(i, 25) {
      int at = (Y + i / 5) * (size + 64) + X + i % 5;
      cost += __vsadu4(left[at], right[at + shift]);
    }
    best = min(best, cost << 8 | shift);
  }
  out[Y * size + X] = best;
}

KERNEL flip_spins(const signed char* own, const signed char* other, signed char* out, int size) {
  int wrap = size - 1, at = Y * size + X;
  int field = other[at] + other[(Y + 1 & wrap) * size + X] + other[(Y - 1 & wrap) * size + X] + other[Y * size + (X + (Y & 1 ? 1 : -1) & wrap)];
  out[at] = scramble(at) * 0x1p-32f < expf(-0.88f * field * own[at]) ? -own[at] : own[at];
}

KERNEL back_project(const float* __restrict__ sinogram, const float2* __restrict__ directions, float* out, int size, int angles) {
  float sum = 0;
  for (int angle = 0; angle < angles; angle++) {
    float place = (X - size / 2) * directions[angle].x + (Y - size / 2) * directions[angle].y + size + 1;
    const float* near = sinogram + angle * (2 * size + 4) + int(place);
    sum += near[0] + (place - floorf(place)) * (near[1] - near[0]);
  }
  out[Y * size + X] = sum;
}

// The first step of non-maximum suppression: a bit for each pair of boxes.
KERNEL overlapping_boxes(const float4* boxes, unsigned long long* masks) {
  __shared__ float4 others[64];
  if (blockIdx.y < blockIdx.x) return;
  others[threadIdx.x] = boxes[blockIdx.y * 64 + threadIdx.x];
  __syncthreads();
  float4 a = boxes[X];
  unsigned long long mask = 0;
  for (int i = blockIdx.x == blockIdx.y ? threadIdx.x + 1 : 0; i < 64; i++) {
    float4 b = others[i];
    float both = fmaxf(fminf(a.x + a.z, b.x + b.z) - fmaxf(a.x, b.x), 0) * fmaxf(fminf(a.y + a.w, b.y + b.w) - fmaxf(a.y, b.y), 0);
    if (both > 0.5f * (a.z * a.w + b.z * b.w - both)) mask |= 1ull << i;
  }
  masks[X * gridDim.y + blockIdx.y] = mask;
}

// A block decodes one sequence, with a thread for each state.
KERNEL viterbi(const float* __restrict__ moves, const float* __restrict__ emissions, unsigned char* sources, int steps) {
  __shared__ float scores[2][128];
  int states = blockDim.x, own = threadIdx.x;
  scores[0][own] = 0;
  for (int step = 0; step < steps; step++) {
    __syncthreads();
    float best = -1e30f;
    int source = 0, at = (blockIdx.x * steps + step) * states + own;
    for (int from = 0; from < states; from++) {
      float score = scores[step & 1][from] + moves[from * states + own];
      if (score > best) best = score, source = from;
    }
    scores[~step & 1][own] = best + emissions[at], sources[at] = source;
  }
}

// Each warp finds the nearest of `n` descriptors of 256 bits.
KERNEL match_descriptors(const uint4* queries, const uint4* known, unsigned* out, int n) {
  uint4 a = queries[X / 32 * 2], b = queries[X / 32 * 2 + 1];
  unsigned best = ~0u;
  for (int i = X % 32; i < n; i += 32) {
    uint4 c = known[2 * i], d = known[2 * i + 1];
    unsigned distance = __popc(a.x ^ c.x) + __popc(a.y ^ c.y) + __popc(a.z ^ c.z) + __popc(a.w ^ c.w);
    distance += __popc(b.x ^ d.x) + __popc(b.y ^ d.y) + __popc(b.z ^ d.z) + __popc(b.w ^ d.w);
    best = min(best, distance << 20 | i);
  }
  best = __reduce_min_sync(~0u, best);
  if (X % 32 == 0) out[X / 32] = best;
}

// A rotation of one qubit of a state vector.
KERNEL qubit_gate(double2* state, int qubit) {
  int low = X >> qubit << qubit + 1 | X & (1 << qubit) - 1, high = low | 1 << qubit;
  double2 a = state[low], b = state[high];
  state[low] = {0.6 * a.x + 0.8 * b.y, 0.6 * a.y - 0.8 * b.x};
  state[high] = {0.6 * b.x + 0.8 * a.y, 0.6 * b.y - 0.8 * a.x};
}

// Powers by Montgomery's multiplication in 64 bits.
KERNEL modular_powers(const unsigned long long* bases, unsigned long long* out, int bits) {
  const unsigned long long prime = 0x3fffffee00000001, inverse = 0x3fffffedffffffff;
  auto times = [=](unsigned long long a, unsigned long long b) {
    unsigned long long sum = __umul64hi(a, b) + __umul64hi(a * b * inverse, prime) + (a * b != 0);
    return sum >= prime ? sum - prime : sum;
  };
  unsigned long long base = bases[X], power = 1;
  for (int bit = 0; bit < bits; bit++, base = times(base, base))
    if (scramble(X) >> bit & 1) power = times(power, base);
  out[X] = power;
}

KERNEL skin_vertices(const float3* points, const uchar4* joints, const float4* weights, const float4* __restrict__ bones, float3* out) {
  float3 p = points[X];
  uchar4 joint = joints[X];
  float4 weight = weights[X];
  float moved[3] = {};
  UNROLLED(i, 4) UNROLLED(axis, 3) {
    float4 row = bones[(&joint.x)[i] * 3 + axis];
    moved[axis] += (&weight.x)[i] * (row.x * p.x + row.y * p.y + row.z * p.z + row.w);
  }
  out[X] = {moved[0], moved[1], moved[2]};
}
