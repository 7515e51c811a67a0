// A Vulkan layer that makes the driver under it fail as others do. A fault holds while a file of its
// name is in the folder $TORCH_SCOPE_FAULTS:
//
//   lose        the devices that exist at the next call are lost, for good; the file is then removed
//   drop        submits do nothing and are reported as done, as after Metal's watchdog
//   refuse      kernels that have the SPIR-V opcode in the file get no pipeline; with 0, none does
//   miscompile  the first opcode in the file becomes the second
//   outdate     windows give no image until one is configured again; the file is then removed
//
// As on Metal, a device is always lost at 4,096 command buffers that have not been submitted.

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "layer.h"

enum { MOST_COMMAND_BUFFERS = 4096, SPIRV_HEADER_WORDS = 5, OUT_OF_DATE = -1000001004 };

typedef struct {
    Header header;
    uint32_t wait_count;
    const void *waits, *wait_stages;
    uint32_t command_buffer_count;
    const void *command_buffers;
    uint32_t signal_count;
    const void *signals;
} SubmitInfo;

typedef struct {
    Header header;
    uint32_t flags;
    size_t bytes;
    const uint32_t *code;
} ModuleInfo;

static const char *path_of(const char *fault) {
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("TORCH_SCOPE_FAULTS"), fault);
    return path;
}

// Whether a fault holds. If so, `numbers` gets those in its file.
static bool holds(const char *fault, unsigned numbers[2]) {
    FILE *file = fopen(path_of(fault), "r");
    if (!file) return false;
    numbers[0] = numbers[1] = 0;
    int count = fscanf(file, "%u %u", &numbers[0], &numbers[1]);
    fclose(file);
    return count <= 2;
}

// A device and its queues start with the same pointer, which the loader puts there.
static struct { void *key; Handle queue; atomic_bool lost, stopped; } devices[256];
static atomic_int device_count, unsubmitted;

static void lose_all(void) {
    for (int at = 0; at < device_count; at++) devices[at].lost = true;
    unsubmitted = 0;
}

static Result (*next_wait_idle)(Handle);

static bool is_lost(Handle handle) {
    if (unlink(path_of("lose")) == 0) lose_all();
    // A new device may have the pointer of an old one.
    for (int at = device_count - 1; at >= 0; at--) {
        if (devices[at].key != *(void **)handle) continue;
        // A device that is really lost runs nothing more, and nobody can wait for it afterwards.
        if (devices[at].lost && !atomic_exchange(&devices[at].stopped, true)) next_wait_idle(devices[at].queue);
        return devices[at].lost;
    }
    return false;
}

static void (*next_get_queue)(Handle, uint32_t, uint32_t, Handle *);
static void get_queue(Handle device, uint32_t family, uint32_t index, Handle *queue) {
    int at = device_count;
    devices[at].key = *(void **)device;
    next_get_queue(device, family, index, queue);
    next_wait_idle = (__typeof__(next_wait_idle))next_device_lookup(device, "vkQueueWaitIdle");
    devices[at].queue = *queue;
    device_count = at + 1;
}

static Result (*next_submit)(Handle, uint32_t, const SubmitInfo *, uint64_t);
static Result submit(Handle queue, uint32_t count, const SubmitInfo *infos, uint64_t fence) {
    if (is_lost(queue)) return ERROR_DEVICE_LOST;
    if (count != 1) return next_submit(queue, count, infos, fence);
    SubmitInfo info = *infos;
    unsubmitted -= info.command_buffer_count;
    if (holds("drop", (unsigned[2]){0})) info.command_buffer_count = 0;
    return next_submit(queue, 1, &info, fence);
}

static Result (*next_begin)(Handle, const void *);
static Result begin(Handle command_buffer, const void *info) {
    if (++unsubmitted > MOST_COMMAND_BUFFERS) lose_all();
    return next_begin(command_buffer, info);
}

static Result (*next_wait_for)(Handle, const void *, uint64_t);
static Result wait_for(Handle device, const void *info, uint64_t timeout) {
    return is_lost(device) ? ERROR_DEVICE_LOST : next_wait_for(device, info, timeout);
}

static Result (*next_progress)(Handle, uint64_t, uint64_t *);
static Result progress(Handle device, uint64_t semaphore, uint64_t *value) {
    return is_lost(device) ? ERROR_DEVICE_LOST : next_progress(device, semaphore, value);
}

// wgpu makes a kernel's module and then its pipeline, on one thread.
static _Thread_local bool is_refused;

static Result (*next_create_module)(Handle, const ModuleInfo *, const void *, uint64_t *);
static Result create_module(Handle device, const ModuleInfo *asked, const void *allocator, uint64_t *module) {
    unsigned refused[2], swapped[2];
    bool refuses = holds("refuse", refused), swaps = holds("miscompile", swapped);
    uint32_t *code = memcpy(malloc(asked->bytes), asked->code, asked->bytes);
    is_refused = refuses && refused[0] == 0;
    // An instruction's first word has its length above its opcode.
    for (size_t at = SPIRV_HEADER_WORDS; at < asked->bytes / 4; at += code[at] >> 16) {
        uint32_t opcode = code[at] & 0xffff;
        is_refused |= refuses && opcode == refused[0];
        if (swaps && opcode == swapped[0]) code[at] += swapped[1] - opcode;
    }
    ModuleInfo info = *asked;
    info.code = code;
    Result result = next_create_module(device, &info, allocator, module);
    free(code);
    return result;
}

static Result (*next_create_pipelines)(Handle, uint64_t, uint32_t, const PipelineInfo *, const void *, uint64_t *);
static Result create_pipelines(Handle device, uint64_t cache, uint32_t count, const PipelineInfo *infos,
                               const void *allocator, uint64_t *pipelines) {
    if (!is_refused) return next_create_pipelines(device, cache, count, infos, allocator, pipelines);
    memset(pipelines, 0, count * sizeof *pipelines);
    return ERROR_UNKNOWN;
}

static Result (*next_acquire)(Handle, uint64_t, uint64_t, uint64_t, uint64_t, uint32_t *);
static Result acquire(Handle device, uint64_t swapchain, uint64_t timeout, uint64_t semaphore, uint64_t fence, uint32_t *image) {
    if (access(path_of("outdate"), F_OK) == 0) return OUT_OF_DATE;
    return next_acquire(device, swapchain, timeout, semaphore, fence, image);
}

static Result (*next_create_swapchain)(Handle, const void *, const void *, uint64_t *);
static Result create_swapchain(Handle device, const void *info, const void *allocator, uint64_t *swapchain) {
    unlink(path_of("outdate"));
    return next_create_swapchain(device, info, allocator, swapchain);
}

static Function hook(const char *name, Function next) {
    HOOK("vkGetDeviceQueue", get_queue)
    HOOK("vkQueueSubmit", submit)
    HOOK("vkBeginCommandBuffer", begin)
    HOOK("vkWaitSemaphores", wait_for)
    HOOK("vkGetSemaphoreCounterValue", progress)
    HOOK("vkCreateShaderModule", create_module)
    HOOK("vkCreateComputePipelines", create_pipelines)
    HOOK("vkAcquireNextImage", acquire)
    HOOK("vkCreateSwapchain", create_swapchain)
    return next;
}

static void adjust(DeviceInfo *info) { (void)info; }
