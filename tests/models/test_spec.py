"""What modules declare of their parameters, and the names under which an architecture is stored."""

import dataclasses
from typing import Annotated

import pytest
import support

from jtrain.models.architecture import Architecture, parse_architecture
from jtrain.models.lora import LoraSpec
from jtrain.models.spec import spec_of
from jtrain.parameters import Kind, file_shapes
from jtrain.stored import StoredAs

ARCH = parse_architecture(support.QWEN2 | {"tie_word_embeddings": False}, "")


def test_the_declared_tensors_are_those_of_a_model_file(tmp_path):
    tensors = support.read_tensors(support.write_model(tmp_path, tie_word_embeddings=False))
    assert file_shapes(spec_of(ARCH, None).parameters) == {name: tensor.shape for name, tensor in tensors.items()}


def test_each_parameter_has_its_kind_and_axes():
    spec = spec_of(ARCH, LoraSpec(4, 8, ("down_proj",), token_ids=(5,)))
    expected = {
        "lm_head.weight": (Kind.EMBEDDING, ("vocab", "hidden"), None),
        "lm_head.adapter.rows": (Kind.TOKEN_ROWS, ("tokens", "hidden"), "lm_head.weight"),
        "norm.weight": (Kind.NORM, ("hidden",), None),
        "layers.self_attn.k_proj.bias": (Kind.BIAS, ("layers", "kv_heads"), None),
        "layers.mlp.down_proj.weight": (Kind.MATRIX, ("layers", "hidden", "mlp"), None),
        "layers.mlp.down_proj.adapter.a": (Kind.LORA_A, ("layers", "rank", "mlp"), "layers.mlp.down_proj.weight"),
    }
    assert {name: (x.kind, x.axes, x.adapts) for name, x in spec.parameters.items() if name in expected} == expected
    assert spec.trained_head == "lm_head.adapter.rows" and spec.trainable.keys().isdisjoint(spec.frozen)
    assert spec.parameters["layers.mlp.down_proj.adapter.b"].file_names[1] == (
        "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"
    )


def test_a_new_field_of_the_architecture_leaves_older_runs_resumable():
    @dataclasses.dataclass(frozen=True)
    class Later(Architecture):
        softcap: Annotated[int | None, StoredAs("softcap")] = None

    assert Later(**vars(ARCH)).identity() == ARCH.identity()
    assert Later(**vars(ARCH), softcap=8).identity() == ARCH.identity() | {"softcap": 8}


def test_a_new_field_without_a_stored_name_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Later(Architecture):
        softcap: int | None = None

    with pytest.raises(TypeError, match=r"Later\.softcap needs a StoredAs"):
        Later(**vars(ARCH)).identity()
