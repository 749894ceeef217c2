/* Reads the tables that examples/digits.py writes: a header, then rows of 64 pixels and a label. */
#include <stdint.h>
#include <stdio.h>

enum { PIXELS = 64, MOST_ROWS = 2000 };

static float images[MOST_ROWS][PIXELS];
static int64_t labels[MOST_ROWS];

/* Gives the number of rows, which is 0 if there is no such table. */
static int read_table(const char *path) {
    FILE *file = fopen(path, "r");
    int rows = 0, label;
    if (!file)
        return 0;
    if (fscanf(file, "%*[^\n]") != EOF) {
        for (; rows < MOST_ROWS; rows++) {
            int pixel = 0;
            while (pixel < PIXELS && fscanf(file, "%f,", &images[rows][pixel]) == 1)
                pixel++;
            if (pixel < PIXELS || fscanf(file, "%d", &label) != 1)
                break;
            labels[rows] = label;
        }
    }
    fclose(file);
    return rows;
}
