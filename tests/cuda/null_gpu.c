// A GPU that accepts everything and computes nothing. It is preloaded under a CUDA 13 build of torch, in place of the
// runtime, the driver, cuBLAS and NCCL. null_gpu.py adds an empty function for each call that is not defined here.
//
// Device memory is address space that is never touched. It reads as zero, except for what the host has copied there
// in small pieces since the last kernel.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// ---- The card

static int architecture(void) { return atoi(getenv("NULL_GPU_ARCHITECTURE")); }
static size_t capacity(void) { return atol(getenv("NULL_GPU_GIB")) << 30; }
static int processors(void) { return architecture() == 90 ? 132 : architecture() == 80 ? 108 : 128; }
static int shared_bytes(void) { return architecture() == 90 ? 232448 : architecture() == 80 ? 166912 : 101376; }

static int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_bytes() + 1024;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return processors();
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return architecture() == 89 ? 1536 : 2048;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture() % 10;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .major = architecture() / 10,
      .minor = architecture() % 10,
      .totalGlobalMem = capacity(),
      .multiProcessorCount = processors(),
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 50 << 20,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = shared_bytes(),
      .sharedMemPerMultiprocessor = shared_bytes() + 1024,
      .memoryBusWidth = 5120,
  };
  sprintf(card->name, "Null %s", architecture() == 90 ? "H100" : architecture() == 80 ? "A100" : "RTX 4090");
  return 0;
}

// Most questions have one answer, which goes through a pointer.
#define ANSWER(where, value) (*(where) = (value), 0)
static long handles = 4096;
#define NEW_HANDLE(where) ANSWER((void **)(where), (void *)__sync_add_and_fetch(&handles, 16))

cudaError_t cudaGetDeviceCount(int *count) { return ANSWER(count, 1); }
cudaError_t cudaGetDevice(int *device) { return ANSWER(device, 0); }
cudaError_t cudaDriverGetVersion(int *version) { return ANSWER(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return ANSWER(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  return ANSWER(value, attribute((CUdevice_attribute)which));
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  return ANSWER(value, attribute(which));
}
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return ANSWER(device, 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { return NEW_HANDLE(context); }
CUresult cuCtxGetDevice(CUdevice *device) { return ANSWER(device, 0); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return ANSWER(active, 1); }
CUresult cuInit(unsigned flags) { return CUDA_ERROR_NO_DEVICE; }  // only NVRTC asks, for its cache

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  Dl_info library;
  dladdr(succeed, &library);
  void *defined = dlsym(dlopen(library.dli_fname, RTLD_NOW), name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return ANSWER(function, defined ? defined : succeed);
}

static __thread cudaError_t last_error;

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = 0;
  return error;
}
const char *cudaGetErrorString(cudaError_t error) { return "refused by the null GPU"; }
const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorNullGpu"; }
CUresult cuGetErrorString(CUresult error, const char **text) { return ANSWER(text, cudaGetErrorString(0)); }

// ---- Graphs. While one is recorded, nothing may involve the host.

static cudaStream_t recorded_stream;
static long recordings;

static enum cudaStreamCaptureStatus status_of(cudaStream_t stream) { return stream && stream == recorded_stream; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  recordings++;
  return ANSWER(&recorded_stream, stream);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  recorded_stream = 0;
  return NEW_HANDLE(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return ANSWER(status, status_of(stream));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (id) *id = recordings;
  return ANSWER(status, status_of(stream));
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return ANSWER(count, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
  return NEW_HANDLE(runnable);
}

// ---- Memory

#define BASE ((char *)0x200000000000)
#define SPAN (1L << 44)
#define PAGE 4096L
#define MOST_RANGES 65536
#define SMALL_COPY 65536

typedef struct { char *begin; size_t size; } Range;
static Range allocations[MOST_RANGES], written[MOST_RANGES];
static int allocation_count, written_count;
static char *next_address;
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int on_device(const void *pointer) { return (char *)pointer >= BASE && (char *)pointer < BASE + SPAN; }

static void *untouched(void *place, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
  return mmap(place, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  if (!next_address) next_address = untouched(BASE, SPAN);
  if (used + size > capacity()) return cudaErrorMemoryAllocation;
  *pointer = next_address;
  allocations[allocation_count++] = (Range){next_address, size};
  next_address += (size + (2 << 20)) & -(2L << 20);
  used += size;
  return 0;
}

cudaError_t cudaFree(void *pointer) {
  for (int index = 0; index < allocation_count; index++)
    if (allocations[index].begin == pointer) {
      used -= allocations[index].size;
      allocations[index] = allocations[--allocation_count];
      break;
    }
  return 0;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = capacity() - used;
  return ANSWER(total, capacity());
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return ANSWER(pointer, untouched(0, size + 1)); }

// Whole pages go back to the system, so that the gigabytes of a checkpoint take no memory.
static void clear(char *begin, size_t size) {
  char *first = (char *)(((uintptr_t)begin + PAGE - 1) & -PAGE);
  char *last = (char *)(((uintptr_t)begin + size) & -PAGE);
  memset(begin, 0, first - begin);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, begin + size - last);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (recorded_stream && !(on_device(to) && on_device(from))) return cudaErrorStreamCaptureUnsupported;
  if (size > SMALL_COPY) {
    if (!on_device(to)) clear(to, size);
    return 0;
  }
  pthread_mutex_lock(&lock);
  if (!on_device(to)) {
    memmove(to, from, size);
  } else if (written_count < MOST_RANGES) {
    memmove(to, from, size);
    written[written_count++] = (Range){to, size};
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  enum cudaMemoryType type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return ANSWER(attributes, (struct cudaPointerAttributes){.type = type});
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return on_device((void *)pointer) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

// ---- Streams, and waits for the device

void (*null_gpu_on_wait)(void);  // observer.py sets it

static cudaError_t wait_for_device(void) {
  if (null_gpu_on_wait) null_gpu_on_wait();
  return recorded_stream ? cudaErrorStreamCaptureUnsupported : 0;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, 0);
  return wait_for_device();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return ANSWER(greatest, -3);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return NEW_HANDLE(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return NEW_HANDLE(event); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t begin, cudaEvent_t end) { return ANSWER(ms, 20); }

// ---- Kernels

long null_gpu_launches;  // benchmarks/calculated reads it

static int run_kernel(void) {
  null_gpu_launches++;
  pthread_mutex_lock(&lock);
  while (written_count) {
    Range range = written[--written_count];
    memset(range.begin, 0, range.size);
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

static int is_launchable(dim3 grid, dim3 block, size_t shared) {
  int has_work = grid.x && grid.y && grid.z;
  return has_work && grid.y <= 65535 && grid.z <= 65535 && block.x * block.y * block.z <= 1024 && shared <= shared_bytes();
}

// torch's own kernels come through the runtime.
static __thread dim3 pushed_grid, pushed_block;
static __thread size_t pushed_shared;
static __thread void *pushed_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed_grid = grid;
  pushed_block = block;
  pushed_shared = shared;
  pushed_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
  *grid = pushed_grid;
  *block = pushed_block;
  *shared = pushed_shared;
  *(void **)stream = pushed_stream;
  return 0;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                               cudaStream_t stream) {
  if (!is_launchable(grid, block, shared)) return last_error = cudaErrorInvalidConfiguration;
  if (recorded_stream && stream != recorded_stream) return last_error = cudaErrorStreamCaptureImplicit;
  return run_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *kernel, void **arguments) {
  return __cudaLaunchKernel(0, launch->gridDim, launch->blockDim, arguments, launch->dynamicSmemBytes, launch->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int built_for = architecture() == 89 ? 86 : architecture();  // torch has no binaries of its own for sm_89
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = built_for, .binaryVersion = built_for, .maxThreadsPerBlock = 1024, .numRegs = 32};
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  return ANSWER(blocks, 2);
}

// Triton's and Inductor's come through the driver.
CUresult cuModuleLoad(CUmodule *module, const char *path) { return NEW_HANDLE(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return NEW_HANDLE(module); }
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return NEW_HANDLE(kernel); }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
  return ANSWER(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
  dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  if (recorded_stream && stream != recorded_stream) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  return is_launchable(grid, block, shared) ? run_kernel() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction kernel, void **arguments, void **extra) {
  return cuLaunchKernel(kernel, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX,
                        launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes, launch->hStream, arguments, extra);
}

// ---- cuBLAS and NCCL

int cublasCreate_v2(void **handle) { return NEW_HANDLE(handle); }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  return ANSWER(found, 1);
}

typedef struct { char bytes[128]; } NcclId;
typedef struct { int ranks; } Communicator;

int ncclCommInitRankConfig(Communicator **communicator, int ranks, NcclId id, int rank, void *config) {
  *communicator = malloc(sizeof(Communicator));
  return ANSWER(&(*communicator)->ranks, ranks);
}
int ncclCommSplit(Communicator *parent, int color, int key, Communicator **part, void *config) {
  return ANSWER(part, parent);
}
int ncclCommCount(Communicator *communicator, int *ranks) { return ANSWER(ranks, communicator->ranks); }
int ncclCommUserRank(Communicator *communicator, int *rank) { return ANSWER(rank, 0); }
int ncclCommGetAsyncError(void *communicator, int *error) { return ANSWER(error, 0); }
int ncclGetVersion(int *version) { return ANSWER(version, 22809); }
