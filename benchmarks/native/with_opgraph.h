#include "net.h"

static net_model *model;

static void check(int code) {
    if (code)
        fprintf(stderr, "%s\n", net_error(model)), exit(1);
}

static void start(const char *path) { check(net_open(&model, path, THREADS)); }

static void run(void) { check(net_run(model, ARGUMENTS, answer)); }
