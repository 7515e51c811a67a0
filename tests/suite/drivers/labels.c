// A Vulkan layer that writes down what a GPU debugger would show, in the file $TORCH_SCOPE_FAULTS/labels.
// Each line is one of:  begin NAME, end, marker NAME, dispatch, draw, buffer NAME.

#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

// From VK_EXT_debug_utils.
typedef struct {
    Header header;
    const char *name;
} Label;

typedef struct {
    Header header;
    int32_t type;
    uint64_t handle;
    const char *name;
} ObjectName;

enum { BUFFER = 9 };

static void note(const char *event, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/labels", getenv("TORCH_SCOPE_FAULTS"));
    FILE *file = fopen(path, "a");
    fprintf(file, "%s %s\n", event, name);
    fclose(file);
}

static void (*next_begin)(Handle, const Label *);
static void begin(Handle commands, const Label *label) {
    note("begin", label->name);
    next_begin(commands, label);
}

static void (*next_end)(Handle);
static void end(Handle commands) {
    note("end", "");
    next_end(commands);
}

static void (*next_marker)(Handle, const Label *);
static void marker(Handle commands, const Label *label) {
    note("marker", label->name);
    next_marker(commands, label);
}

static void (*next_dispatch)(Handle, uint32_t, uint32_t, uint32_t);
static void dispatch(Handle commands, uint32_t x, uint32_t y, uint32_t z) {
    note("dispatch", "");
    next_dispatch(commands, x, y, z);
}

static void (*next_draw)(Handle, uint32_t, uint32_t, uint32_t, uint32_t);
static void draw(Handle commands, uint32_t vertices, uint32_t instances, uint32_t first_vertex, uint32_t first_instance) {
    note("draw", "");
    next_draw(commands, vertices, instances, first_vertex, first_instance);
}

static Result (*next_name_object)(Handle, const ObjectName *);
static Result name_object(Handle device, const ObjectName *object) {
    if (object->type == BUFFER) note("buffer", object->name);
    return next_name_object(device, object);
}

static Function hook(const char *name, Function next) {
    HOOK("vkCmdBeginDebugUtilsLabelEXT", begin)
    HOOK("vkCmdEndDebugUtilsLabelEXT", end)
    HOOK("vkCmdInsertDebugUtilsLabelEXT", marker)
    HOOK("vkCmdDispatch", dispatch)
    HOOK("vkCmdDraw", draw)
    HOOK("vkSetDebugUtilsObjectNameEXT", name_object)
    return next;
}

static void adjust(DeviceInfo *info) {}
