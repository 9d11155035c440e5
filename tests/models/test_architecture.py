"""Reading configs with windows, RoPE scalings, delta nets and experts."""

import pytest
import support
from support import FAMILIES, QWEN2, YARN

from jtrain.data.packing import Work
from jtrain.errors import UserError
from jtrain.models.architecture import parse_architecture, with_overrides
from jtrain.models.lora import LoraSpec, expand_targets
from jtrain.models.spec import spec_of
from jtrain.parameters import count

SLIDING = {"use_sliding_window": True, "sliding_window": 8, "num_hidden_layers": 3}


def parsed(family=None, **changes):
    return parse_architecture(QWEN2 | FAMILIES.get(family, {}) | changes, "config.json")


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        (SLIDING | {"max_window_layers": 1}, (None, 8, 8)),
        (SLIDING | {"max_window_layers": 0}, (8, 8, 8)),
        (SLIDING, (None, None, None)),  # from layer 28 on
        (SLIDING | {"max_window_layers": 0, "use_sliding_window": False}, (None, None, None)),
        (SLIDING | {"model_type": "qwen3_moe", "max_window_layers": 3}, (8, 8, 8)),
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
    ],
)
def test_the_layers_that_slide_are_those_of_transformers(changes, windows):
    assert parsed(**changes).windows == windows


def test_yarn_extends_the_positions_as_qwens_instructions_mean_it():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parsed(rope_scaling=scaling, max_position_embeddings=32768).max_positions == 131072


def test_a_scaling_that_would_hide_theta_is_refused():
    config = {name: value for name, value in QWEN2.items() if name != "rope_theta"}
    config |= {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4}}
    with pytest.raises(UserError, match="Move its fields into rope_parameters"):
        parse_architecture(config, "")


def test_a_released_hybrids_fields_are_all_known():
    text = support.QWEN3_5_27B | {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
    text |= {"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    text |= {"output_gate_type": "swish", "partial_rotary_factor": 0.25}
    text |= {"rope_parameters": {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}}
    arch = parse_architecture({"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 27}}, "")
    assert [kind.is_recurrent for kind in arch.pattern] == [True, True, True, False] and arch.rotary_dim == 64


def test_fewer_layers_keep_their_types():
    arch = parse_architecture(with_overrides(QWEN2 | FAMILIES["qwen3_5"], {"num_hidden_layers": 3}), "")
    assert [kind.is_recurrent for kind in arch.pattern] == [True, False, True]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (None, {"num_experts": 4}, "does not know num_experts"),
        (None, {"model_type": "qwen2_moe"}, "qwen2_moe is not supported.*qwen3_5_moe"),
        (None, {"layer_types": ["linear_attention"] * 2}, "linear_attention, which is not supported"),
        (None, {"layer_types": ["sliding_attention"] * 2}, "Give it a sliding_window"),
        (None, {"rope_scaling": YARN | {"novel": 1}}, "RoPE settings"),
        (None, {"rope_scaling": YARN | {"factor": -1}}, "factor must be a positive"),
        (None, {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "lists 1 layers"),
        ("qwen3_5", {"layer_types": "linear_attention"}, "must be a list"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid' is not supported"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "must be a multiple of linear_num_key_heads"),
        ("qwen3_5", {"head_dim": 12}, "partial_rotary_factor"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "more than the 8 experts"),
        ("qwen3_moe", {"num_local_experts": 4}, "differ"),
    ],
)
def test_what_cannot_be_computed_is_refused(family, changes, cause):
    with pytest.raises(UserError, match=cause):
        parsed(family, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_flops_count_the_matrices_that_a_token_meets(family):
    arch = parsed(family)
    matrices = [x for x in spec_of(arch, None).base.values() if x.is_stacked and x.allows_16_bits]
    assert arch.layer_matrix_parameters == sum(x.size // 4 if len(x.shape) == 4 else x.size for x in matrices)


def test_flops_count_only_the_keys_in_a_window():
    pairs = Work.of([(10, ())]).attended_pairs
    assert parsed("windows").training_flops(0, 0, pairs, True) == 12 * 64 * (55 + 15 + 5 * 5)


def test_the_30b_has_its_published_sizes_and_pefts_adapters():
    arch = parse_architecture(support.QWEN3_30B, "")
    assert count(spec_of(arch, None).base) == 30_532_122_624
    assert expand_targets(["all_linear"], arch) == ("q_proj", "k_proj", "v_proj", "o_proj")
    assert expand_targets(["mlp"], arch) == expand_targets(["experts"], arch)
    assert count(spec_of(arch, LoraSpec(16, 32, expand_targets(["experts"], arch))).adapters) == 981_467_136
