// Compiles kernels with one of Microsoft's compilers, with the options that wgpu gives it.
//
//   hlsl.exe fxc|dxc FOLDER_OF_DLLS LIST TIMES
//
// LIST has a path on each line, of the form KERNEL.ENTRY_POINT.COMPILER. TIMES gets the CPU time of
// each. It fails if a kernel is refused, or takes FXC too long.

#define COBJMACROS
#include <d3dcompiler.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <windows.h>

static const double MOST_SECONDS_FOR_FXC = 3.0;

// MinGW has no header for DXC. These are the starts of its interfaces, as far as they are called.
typedef struct Result Result;
struct Result {
    struct {
        void *unknown[3];
        HRESULT(WINAPI *status)(Result *, HRESULT *);
        void *output;
        HRESULT(WINAPI *errors)(Result *, ID3DBlob **);
    } *call;
};

typedef struct {
    const void *text;
    SIZE_T bytes;
    UINT code_page;
} Source;

typedef struct Compiler Compiler;
struct Compiler {
    struct {
        void *unknown[3];
        HRESULT(WINAPI *compile)(Compiler *, const Source *, const WCHAR **, UINT32, void *, const GUID *, Result **);
    } *call;
};

static const GUID COMPILER_CLASS = {0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID COMPILER_3 = {0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID RESULT = {0x58346cda, 0xdde7, 0x4497, {0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59}};

static HRESULT with_fxc(FARPROC function, Source source, const char *entry, ID3DBlob **errors) {
    ID3DBlob *code = NULL;
    return ((pD3DCompile)(void *)function)(source.text, source.bytes, "kernel", NULL, NULL, entry, "cs_5_1",
                                           D3DCOMPILE_ENABLE_STRICTNESS, 0, &code, errors);
}

static HRESULT with_dxc(FARPROC function, Source source, const char *entry, ID3DBlob **errors) {
    typedef HRESULT(WINAPI * Create)(const GUID *, const GUID *, Compiler **);
    WCHAR wide[MAX_PATH];
    MultiByteToWideChar(CP_UTF8, 0, entry, -1, wide, MAX_PATH);
    const WCHAR *options[] = {L"-E", wide, L"-T", L"cs_6_2", L"-HV", L"2018", L"-no-warnings", L"-Ges", L"-enable-16bit-types"};
    Compiler *compiler;
    Result *result;
    HRESULT status = ((Create)(void *)function)(&COMPILER_CLASS, &COMPILER_3, &compiler);
    if (SUCCEEDED(status))
        status = compiler->call->compile(compiler, &source, options, ARRAYSIZE(options), NULL, &RESULT, &result);
    if (SUCCEEDED(status)) {
        result->call->errors(result, errors);
        result->call->status(result, &status);
    }
    return status;
}

static double cpu_seconds(void) {
    FILETIME unused;
    union { FILETIME time; ULONGLONG ticks; } kernel, user;
    GetProcessTimes(GetCurrentProcess(), &unused, &unused, &kernel.time, &user.time);
    return (kernel.ticks + user.ticks) * 1e-7;
}

int main(int count, char **arguments) {
    if (count != 5) return fputs("usage: hlsl fxc|dxc FOLDER_OF_DLLS LIST TIMES\n", stderr), 2;
    bool is_fxc = strcmp(arguments[1], "fxc") == 0;
    static char path[4096], text[1 << 24];
    snprintf(path, sizeof path, "%s/%s.dll", arguments[2], is_fxc ? "d3dcompiler_47" : "dxcompiler");
    FARPROC function = GetProcAddress(LoadLibraryA(path), is_fxc ? "D3DCompile" : "DxcCreateInstance");
    FILE *list = fopen(arguments[3], "r"), *times = fopen(arguments[4], "wb");
    if (!function || !list || !times) return fprintf(stderr, "error: cannot open %s, the list or the times\n", path), 2;

    int kernels = 0, faults = 0;
    double longest = 0;
    for (; fscanf(list, " %4095[^\n]", path) == 1; kernels++) {
        char entry[MAX_PATH];
        FILE *file = fopen(path, "rb");
        if (!file || sscanf(strrchr(path, '/'), "%*[^.].%259[^.]", entry) != 1)
            return fprintf(stderr, "error: %s is no kernel\n", path), 2;
        Source source = {text, fread(text, 1, sizeof text, file), CP_UTF8};
        fclose(file);

        ID3DBlob *errors = NULL;
        HRESULT status = S_OK;
        double seconds = DBL_MAX;
        // Other work on the machine slows even the CPU's time, so a slow kernel gets more tries.
        for (int tries = 0; tries < 3 && seconds > MOST_SECONDS_FOR_FXC; tries++) {
            double start = cpu_seconds();
            status = (is_fxc ? with_fxc : with_dxc)(function, source, entry, &errors);
            seconds = fmin(seconds, cpu_seconds() - start);
        }
        fprintf(times, "%.2f %s\n", seconds, path);
        longest = max(longest, seconds);
        if (FAILED(status)) {
            faults++;
            printf("error: %s is refused\n", path);
            if (errors) fwrite(ID3D10Blob_GetBufferPointer(errors), 1, ID3D10Blob_GetBufferSize(errors), stdout);
        } else if (is_fxc && seconds > MOST_SECONDS_FOR_FXC) {
            faults++;
            printf("error: %s takes %.1f s, and may take %.0f\n", path, seconds, MOST_SECONDS_FOR_FXC);
        }
    }
    printf("%s: %d kernels, %d faults, the longest in %.1f s\n", arguments[1], kernels, faults, longest);
    return faults > 0;
}
