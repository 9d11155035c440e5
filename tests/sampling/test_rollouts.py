import numpy as np
import pytest
import support

from jtrain.config.keys import to_settings
from jtrain.parallel.layout import Layout
from jtrain.sampling.rollouts import Group, Reply, RolloutShape, pack_groups


def group(prompt, *replies):
    return Group([1] * prompt, [Reply([2] * length) for length in replies])


def lengths(rows):
    return [[(len(prompt), *(len(reply.ids) for reply in replies)) for prompt, replies in row] for row in rows]


def test_a_group_stays_whole_unless_splitting_it_saves_a_sequence():
    assert lengths(pack_groups([group(2, 4, 4)] * 2, 16, packing=True)) == [[(2, 4, 4)], [(2, 4, 4)]]
    assert lengths(pack_groups([group(2, 4, 4)] * 3, 16, packing=True)) == [[(2, 4, 4), (2, 4)], [(2, 4), (2, 4, 4)]]
    assert lengths(pack_groups([group(2, 1, 1), group(2, 9, 9)], 16, packing=False)) == [
        [(2, 1, 1)],
        [(2, 9)],
        [(2, 9)],
    ]


@pytest.mark.parametrize("seed", range(60))
def test_the_static_shape_holds_any_rollout(seed):
    random = np.random.default_rng(seed)
    prompts, generations, new, batch_size = random.integers((1, 2, 1, 1), (9, 7, 90, 5)).tolist()
    longest = int(random.integers(1, 80))
    seq_len = longest + int(random.integers(1, 500))
    keys = {"objective__name": "grpo", "objective__prompts_per_step": prompts, "objective__generations": generations}
    keys |= {"generation__max_new_tokens": new, "data__batch_size": batch_size, "data__packing": bool(seed % 3)}
    shape = RolloutShape(
        to_settings(support.make_config("a", "b", "c", data__seq_len=seq_len, **keys)), longest, Layout.local()
    )
    for least in (1, 0.9, 0):
        sizes = random.integers(max(least * longest, 1), longest + 1, prompts).tolist()
        rooms = [min(new, seq_len - size) for size in sizes]
        groups = [
            group(size, *random.integers(max(least * room, 1), room + 1, generations))
            for size, room in zip(sizes, rooms, strict=True)
        ]
        batch, micro_batches = shape.batch(groups, (), 0)
        assert (batch.targets[:micro_batches] == 2).sum() == sum(each.length - len(each.prompt) for each in groups)
