// A Vulkan layer that appends the driver's statistics of each kernel to the file $TORCH_SCOPE_STATISTICS,
// as a line of NAME=NUMBER between tabs.

#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

// From VK_KHR_pipeline_executable_properties.
enum { FEATURES = 1000269000, EXECUTABLE_INFO = 1000269003, STATISTIC = 1000269004 };
enum { CAPTURE_STATISTICS = 0x40, SIGNED = 1, UNSIGNED = 2, MOST_STATISTICS = 64, MOST_EXTENSIONS = 256 };

typedef struct {
    Header header;
    uint64_t pipeline;
    uint32_t index;
} ExecutableInfo;

typedef struct {
    Header header;
    char name[256], description[256];
    int32_t format;
    int64_t value;
} Statistic;

typedef Result (*GetStatistics)(Handle, const ExecutableInfo *, uint32_t *, Statistic *);

static void report(Handle device, uint64_t pipeline) {
    Statistic all[MOST_STATISTICS];
    uint32_t count = MOST_STATISTICS;
    for (uint32_t at = 0; at < count; at++) all[at].header = (Header){STATISTIC, NULL};
    GetStatistics get = (GetStatistics)next_device_lookup(device, "vkGetPipelineExecutableStatisticsKHR");
    get(device, &(ExecutableInfo){{EXECUTABLE_INFO, NULL}, pipeline, 0}, &count, all);

    FILE *file = fopen(getenv("TORCH_SCOPE_STATISTICS"), "a");
    for (Statistic *it = all; it < all + count; it++)
        if (it->format == SIGNED || it->format == UNSIGNED) fprintf(file, "%s=%lld\t", it->name, (long long)it->value);
    fputc('\n', file);
    fclose(file);
}

// wgpu makes one pipeline at a time.
static Result (*next_create_pipelines)(Handle, uint64_t, uint32_t, const PipelineInfo *, const void *, uint64_t *);
static Result create_pipelines(Handle device, uint64_t cache, uint32_t count, const PipelineInfo *asked,
                               const void *allocator, uint64_t *pipeline) {
    if (count != 1) return ERROR_UNKNOWN;
    PipelineInfo info = *asked;
    info.flags |= CAPTURE_STATISTICS;
    Result result = next_create_pipelines(device, cache, 1, &info, allocator, pipeline);
    if (result == SUCCESS) report(device, *pipeline);
    return result;
}

static Function hook(const char *name, Function next) {
    HOOK("vkCreateComputePipelines", create_pipelines)
    return next;
}

static void adjust(DeviceInfo *info) {
    static struct { Header header; uint32_t enabled; } features;
    static const char *extensions[MOST_EXTENSIONS];
    features.header = (Header){FEATURES, info->header.next};
    features.enabled = 1;
    info->header.next = &features.header;
    memcpy(extensions, info->extensions, info->extension_count * sizeof *extensions);
    extensions[info->extension_count++] = "VK_KHR_pipeline_executable_properties";
    info->extensions = extensions;
}
