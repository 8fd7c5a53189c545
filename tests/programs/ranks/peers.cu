// One process with two GPUs. Given an argument, it is instead the process that opens the first one's memory.
#include <cstdio>
#include <cstdlib>
#include <nccl.h>
#include <string>

#define EXPECT(holds) if (!(holds)) return printf("line %d fails\n", __LINE__), 1

__global__ void add(float *to, const float *from) { to[threadIdx.x] += from[threadIdx.x]; }

int main(int count, char **words) {
    cudaIpcMemHandle_t handle;
    float *data[2], *pinned;
    if (count > 1) {
        EXPECT(fread(&handle, sizeof handle, 1, stdin));
        EXPECT(!cudaIpcOpenMemHandle((void **)data, handle, cudaIpcMemLazyEnablePeerAccess));
        add<<<1, 4>>>(data[0], data[0]);
        return cudaIpcCloseMemHandle(data[0]);
    }
    int gpus, can;
    cudaStream_t streams[2];
    cudaEvent_t reduced;
    ncclComm_t comms[2];
    cudaPointerAttributes attributes;
    EXPECT(!cudaGetDeviceCount(&gpus) && gpus == 2 && !cudaDeviceCanAccessPeer(&can, 0, 1) && can);
    cudaMallocHost(&pinned, 16);
    for (int i = 0; i < 4; i++) pinned[i] = i;
    for (int gpu = 0; gpu < 2; gpu++) cudaSetDevice(gpu), cudaMalloc(&data[gpu], 16), cudaStreamCreate(&streams[gpu]);
    cudaMemset(data[1], 0, 16);
    add<<<1, 4>>>(data[1], pinned);
    EXPECT(!cudaMemcpyPeer(data[0], 0, data[1], 1, 16) && !cudaDeviceSynchronize());
    EXPECT(!cudaPointerGetAttributes(&attributes, data[0]) && attributes.device == 0);
    add<<<1, 4, 0, streams[0]>>>(data[1], pinned);
    EXPECT(cudaGetLastError() == cudaErrorInvalidResourceHandle);

    EXPECT(!ncclCommInitAll(comms, 2, nullptr));
    ncclGroupStart();
    for (int gpu = 0; gpu < 2; gpu++) ncclAllReduce(data[gpu], data[gpu], 4, ncclFloat, ncclSum, comms[gpu], streams[gpu]);
    EXPECT(!ncclGroupEnd());
    cudaEventCreate(&reduced), cudaEventRecord(reduced, streams[1]);
    cudaSetDevice(0), cudaStreamWaitEvent(streams[0], reduced);
    cudaMemPool_t pool;
    cudaMemAccessDesc access{{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
    float *pooled;
    cudaSetDevice(1), cudaMallocAsync(&pooled, 16, 0), cudaMemset(pooled, 0, 16), cudaDeviceSynchronize();
    cudaDeviceGetDefaultMemPool(&pool, 1), cudaMemPoolSetAccess(pool, &access, 1), cudaSetDevice(0);
    cudaMemPool_t located;
    cudaMemLocation second{cudaMemLocationTypeDevice, 1};
    EXPECT(!cudaMemGetDefaultMemPool(&located, &second, cudaMemAllocationTypePinned) && located == pool);
    EXPECT(!cudaMemGetMemPool(&located, &second, cudaMemAllocationTypePinned) && located == pool);
    add<<<1, 4, 0, streams[0]>>>(data[0], pooled);
    EXPECT(!cudaStreamSynchronize(streams[0]) && !cudaFree(pooled));
    EXPECT(!cudaDeviceEnablePeerAccess(1, 0) && cudaDeviceEnablePeerAccess(1, 0) == cudaErrorPeerAccessAlreadyEnabled);
    cudaGetLastError();
    add<<<1, 4, 0, streams[0]>>>(data[0], data[1]);
    EXPECT(!cudaStreamSynchronize(streams[0]) && !cudaIpcGetMemHandle(&handle, data[0]));

    FILE *child = popen((std::string(words[0]) + " opens").c_str(), "w");
    fwrite(&handle, sizeof handle, 1, child);
    EXPECT(!pclose(child) && !cudaMemcpy(pinned, data[0], 16, cudaMemcpyDeviceToHost) && pinned[3] == 3 * 8);
    for (int gpu = 0; gpu < 2; gpu++) EXPECT(!ncclCommDestroy(comms[gpu]) && !cudaFree(data[gpu]));
    EXPECT(!cudaFreeHost(pinned));

    // What is set on the second GPU, or allocated there by a graph, shows there alone, and outlives the first's reset.
    cudaGraph_t graph;
    cudaGraphExec_t launchable;
    cudaSetDevice(1), cudaDeviceSetLimit(cudaLimitPrintfFifoSize, 4 << 20), cudaSetDeviceFlags(cudaDeviceScheduleYield);
    cudaDeviceSetCacheConfig(cudaFuncCachePreferL1);
    cudaStreamBeginCapture(streams[1], cudaStreamCaptureModeGlobal), cudaMallocAsync(&pooled, 16, streams[1]);
    cudaStreamEndCapture(streams[1], &graph), cudaGraphInstantiate(&launchable, graph);
    EXPECT(!cudaGraphLaunch(launchable, streams[1]) && !cudaDeviceSynchronize());
    for (int gpu = 0; gpu < 2; gpu++) {
        size_t limit, used;
        unsigned flags;
        cudaFuncCache cache;
        cudaSetDevice(gpu), cudaDeviceGetLimit(&limit, cudaLimitPrintfFifoSize), cudaGetDeviceFlags(&flags);
        cudaDeviceGetCacheConfig(&cache), cudaDeviceGetGraphMemAttribute(gpu, cudaGraphMemAttrUsedMemCurrent, &used);
        EXPECT((limit == 4 << 20) == gpu && !!(flags & cudaDeviceScheduleYield) == gpu && !!cache == gpu && !!used == gpu);
        EXPECT(cudaMemPoolDestroy(pool) == cudaErrorInvalidValue);
        EXPECT(gpu ? !cudaFree(pooled) : !cudaDeviceReset());
    }
    puts("all hold");
}
