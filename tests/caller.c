/* Calls an exported model once: caller LIBRARY NAME STATE MEMORY ARGUMENT...
 *
 * MEMORY is a file with all arrays, which is printed after the run. An argument is n5 for the number
 * 5, a64 for the array at offset 64, or l64,4,2 for a late fetch of 2 axes and 4 bytes an element.
 * That is printed last, and its shape is the next argument.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define EIGHT(at) w[at], w[at + 1], w[at + 2], w[at + 3], w[at + 4], w[at + 5], w[at + 6], w[at + 7]

static void *function(char **argv, const char *ending) {
    char name[256];
    snprintf(name, sizeof name, "%s_%s", argv[2], ending);
    return dlsym(dlopen(argv[1], RTLD_NOW), name);
}

int main(int argc, char **argv) {
    int (*open)(void **, const char *, int) = function(argv, "open");
    int (*run)(void *, ...) = function(argv, "run");
    const char *(*error)(void *) = function(argv, "error");
    FILE *file = fopen(argv[4], "rb");
    long size = (fseek(file, 0, SEEK_END), ftell(file));
    char *memory = malloc(size + 1);
    int64_t w[64] = {0};
    void *model;
    rewind(file);
    size = fread(memory, 1, size, file);
    for (int at = 5; at < argc; at++)
        w[at - 5] = atoll(argv[at] + 1) + (argv[at][0] == 'n' ? 0 : (int64_t)memory);
    int code = open(&model, argv[3], 2);
    if (!code)
        code = run(model, EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56));
    if (code)
        return fputs(error(model), stderr), code;
    fwrite(memory, 1, size, stdout);
    for (int at = 5; at < argc; at++) {
        long bytes, axes;
        if (sscanf(argv[at], "l%*d,%ld,%ld", &bytes, &axes) != 2)
            continue;
        while (axes--)
            bytes *= ((int64_t *)w[at - 4])[axes];
        fwrite(*(char **)w[at - 5], 1, bytes, stdout);
    }
    return 0;
}
