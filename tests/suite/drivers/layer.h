// The frame of a Vulkan layer, which stands between a program and any driver. It declares the little
// of Vulkan that it needs, so that it builds with no headers installed.
//
// The file that includes this defines `hook` and `adjust`. One process may use one driver.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef int32_t Result;
typedef void *Handle;
typedef void (*Function)(void);
typedef Function (*Lookup)(Handle, const char *);

enum { SUCCESS = 0, ERROR_DEVICE_LOST = -4, ERROR_UNKNOWN = -13 };

// How every structure starts.
typedef struct Header {
    int32_t type;
    const struct Header *next;
} Header;

typedef struct {
    Header header;
    uint32_t flags, queue_count;
    const void *queues;
    uint32_t layer_count;
    const char *const *layers;
    uint32_t extension_count;
    const char *const *extensions;
    const void *features;
} DeviceInfo;

typedef struct {
    Header header;
    uint32_t flags;
    struct {
        Header header;
        uint32_t flags, stage;
        uint64_t module;
        const char *name;
        const void *specialization;
    } stage;
    uint64_t layout, base;
    int32_t base_index;
} PipelineInfo;

// How the loader tells each layer of the next one.
typedef struct Link {
    struct Link *next;
    Lookup instance_lookup, device_lookup;
} Link;

typedef struct {
    Header header;
    int32_t function;
    Link *link;
} LoaderInfo;

enum { LOADER_INSTANCE_INFO = 47, LOADER_DEVICE_INFO = 48 };

// Gives what stands in for the device function `name`, whose next version is `next`.
static Function hook(const char *name, Function next);
// May change what a device is asked for.
static void adjust(DeviceInfo *info);

// In `hook`: remembers the next version of `wanted` in `next_OWN`, and gives OWN.
#define HOOK(wanted, own)                                        \
    if (!strcmp(name, wanted) || !strcmp(name, wanted "KHR")) { \
        next_##own = (__typeof__(next_##own))next;               \
        return (Function)own;                                    \
    }

static Lookup next_instance_lookup, next_device_lookup;
static Handle last_instance;

static Link *take_link(const Header *header, int32_t type) {
    while (header->type != type || ((LoaderInfo *)header)->function != 0) header = header->next;
    Link *link = ((LoaderInfo *)header)->link;
    ((LoaderInfo *)header)->link = link->next;
    return link;
}

static Result create_instance(const Header *info, const void *allocator, Handle *instance) {
    next_instance_lookup = take_link(info, LOADER_INSTANCE_INFO)->instance_lookup;
    Result result = ((__typeof__(&create_instance))next_instance_lookup(NULL, "vkCreateInstance"))(info, allocator, instance);
    last_instance = *instance;
    return result;
}

static Result create_device(Handle adapter, const DeviceInfo *asked, const void *allocator, Handle *device) {
    Link *link = take_link(&asked->header, LOADER_DEVICE_INFO);
    next_device_lookup = link->device_lookup;
    DeviceInfo info = *asked;
    adjust(&info);
    return ((__typeof__(&create_device))link->instance_lookup(last_instance, "vkCreateDevice"))(adapter, &info, allocator, device);
}

Function layer_device_lookup(Handle device, const char *name) {
    if (!strcmp(name, "vkGetDeviceProcAddr")) return (Function)layer_device_lookup;
    Function next = next_device_lookup(device, name);
    return next ? hook(name, next) : NULL;
}

Function layer_instance_lookup(Handle instance, const char *name) {
    if (!strcmp(name, "vkGetInstanceProcAddr")) return (Function)layer_instance_lookup;
    if (!strcmp(name, "vkGetDeviceProcAddr")) return (Function)layer_device_lookup;
    if (!strcmp(name, "vkCreateInstance")) return (Function)create_instance;
    if (!strcmp(name, "vkCreateDevice")) return (Function)create_device;
    Function next = next_instance_lookup ? next_instance_lookup(instance, name) : NULL;
    // This extension is the instance's, so the loader looks here for its device functions too.
    return next && strstr(name, "DebugUtils") ? hook(name, next) : next;
}
