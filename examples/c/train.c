/* Trains the classifier of digits in C. Python, and the program `classify`, can read what it saves. */
#include <stdlib.h>

#include "learner.h"
#include "table.h"

enum { BATCH = 32 };

static int train(learner_model *model, int rows, int epochs) {
    for (int epoch = 1; epoch <= epochs; epoch++) {
        float total = 0, loss;
        for (int first = 0; first < rows; first += BATCH) {
            int count = rows - first < BATCH ? rows - first : BATCH;
            if (learner_run(model, count, images[first], labels + first, &loss))
                return 1;
            total += loss * count;
        }
        printf("epoch %d: loss %.4f\n", epoch, total / rows);
    }
    return 0;
}

int main(int argc, char **argv) {
    learner_model *model;
    int rows = argc == 5 ? read_table(argv[2]) : 0, failed;
    if (!rows) {
        fputs("usage: train STATE.safetensors TABLE.csv EPOCHS OUT.safetensors\n", stderr);
        return 2;
    }
    failed = learner_open(&model, argv[1], 0) || train(model, rows, atoi(argv[3])) ||
             learner_save(model, argv[4]);
    if (failed)
        fprintf(stderr, "%s\n", learner_error(model));
    learner_close(model);
    return failed;
}
