"""What the ranks of a job check, each on an emulated GPU."""

from distributed import on_meshes, on_ranks

from .devices import drivers, executor_on

DEVICE = drivers()[-1]
BOTH = executor_on(DEVICE, compile=False), executor_on(DEVICE)


def collectives():
    on_ranks.collectives_and_their_gradients(BOTH)


def training():
    for executor in BOTH:
        on_ranks.compare("weighted_classes_and_dropout", executor, shards=True)


def meshes():
    chosen = [{"mesh": {"model": 2}}, {"mesh": {"pipeline": 2}, "microbatches": 2}]
    on_meshes.a_gpt_trains_to_one_process_s_weights(BOTH[0], chosen)
    for executor in BOTH:
        on_meshes.every_collective_carries_uneven_parts([executor])


def failing():
    on_ranks.a_failure_on_one_rank_changes_nothing_on_any(BOTH)
