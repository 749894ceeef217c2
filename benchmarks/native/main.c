/* Opens a model, prints its first answer's first number and the peak memory, and then for each
 * line of its input prints the median microseconds of some runs.
 *
 * The arguments are the model's file and those of its inputs. ENGINE names a file that defines
 * `start` and `run`. It is written for each model, as `model.h` is.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static void *inputs[INPUTS];
static float answer[ANSWER_SIZE];

#include ENGINE

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static long peak_kilobytes(void) {
    char line[256];
    long found = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "VmHWM: %ld", &found);
    return found;
}

int main(int argc, char **argv) {
    double times[15];
    for (int at = 0; at < INPUTS && at + 2 < argc; at++) {
        inputs[at] = malloc(input_bytes[at]);
        if (!fread(inputs[at], input_bytes[at], 1, fopen(argv[at + 2], "rb")))
            return 1;
    }
    start(argv[1]);
    run();
    printf("%g %ld\n", answer[0], peak_kilobytes());
    while (fflush(stdout), getchar() != EOF) {
        for (int at = 0; at < 15; at++) {
            double began = now();
            run();
            times[at] = now() - began;
        }
        qsort(times, 15, sizeof *times, by_size);
        printf("%f\n", times[7]);
    }
    return 0;
}
