# Builds and runs both programs, on the files that `make demo` leaves in FOLDER.
FOLDER ?= ../../build/demo
OPGRAPH ?= opgraph
CFLAGS ?= -std=c99 -O2 -Wall -Wextra -Werror

run: $(FOLDER)/classify $(FOLDER)/train
	cd $(FOLDER) && $(CHECKER) ./classify digits.safetensors test.csv
	cd $(FOLDER) && $(CHECKER) ./train learner.safetensors train.csv 3 learnt.safetensors
	cd $(FOLDER) && $(CHECKER) ./classify learnt.safetensors test.csv

$(FOLDER)/digits.o: $(FOLDER)/digits.opg
	$(OPGRAPH) export $< --fetch digit --output $(FOLDER)/digits

$(FOLDER)/learner.o: $(FOLDER)/untrained.opg
	$(OPGRAPH) export $< --train --output $(FOLDER)/learner

$(FOLDER)/classify: classify.c table.h $(FOLDER)/digits.o
	$(CC) $(CFLAGS) -I$(FOLDER) $< $(FOLDER)/digits.o -lm -lpthread -o $@

$(FOLDER)/train: train.c table.h $(FOLDER)/learner.o
	$(CC) $(CFLAGS) -I$(FOLDER) $< $(FOLDER)/learner.o -lm -lpthread -o $@

.PHONY: run
