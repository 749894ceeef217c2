"""What the ranks of a job check, each on an emulated GPU."""

from distributed import on_ranks

from .devices import drivers, executor_on

DEVICE = drivers()[-1]
BOTH = executor_on(DEVICE, compile=False), executor_on(DEVICE)


def collectives():
    on_ranks.collectives_and_their_gradients(BOTH)


def training():
    for executor in BOTH:
        on_ranks.compare("weighted_classes_and_dropout", executor, shards=True)


def failing():
    on_ranks.a_failure_on_one_rank_changes_nothing_on_any(BOTH)
