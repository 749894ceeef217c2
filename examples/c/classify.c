/* Classifies handwritten digits with an exported model. It fails if under 80% are right. */
#include "digits.h"
#include "table.h"

int main(int argc, char **argv) {
    static int64_t guesses[MOST_ROWS];
    digits_model *model;
    int rows = argc == 3 ? read_table(argv[2]) : 0, right = 0;
    if (!rows) {
        fputs("usage: classify STATE.safetensors TABLE.csv\n", stderr);
        return 2;
    }
    if (digits_open(&model, argv[1], 0) || digits_run(model, rows, images[0], guesses)) {
        fprintf(stderr, "%s\n", digits_error(model));
        digits_close(model);
        return 1;
    }
    digits_close(model);
    for (int row = 0; row < rows; row++)
        right += guesses[row] == labels[row];
    printf("%d of %d digits are right\n", right, rows);
    return right < 0.8 * rows;
}
