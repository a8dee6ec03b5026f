"""Quantised models are dequantised or refused."""

import json
import shutil

import pytest
import torch
from letters import tiny_config
from safetensors.torch import load_file, save_file
from tiny import tiny_model
from transformers import AutoModelForCausalLM

import sandgym
from sandgym.policy.models import load_model
from sandgym.trainer.weights.model import PolicyModel


def mark_quantized(folder, **quantization):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))


def test_gpt_oss_in_mxfp4_is_loaded_and_saved_dequantised(tmp_path):
    tiny_model("gpt_oss").bfloat16().save_pretrained("base")
    tensors = load_file("base/model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each half of a byte is the number 1, and each block's scale is 2 ** -3.
        tensors[f"{name}_blocks"] = torch.full([experts, outputs, inputs // 32, 16], 0x22, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full([experts, outputs, inputs // 32], 124, dtype=torch.uint8)
    save_file(tensors, "quantized.safetensors", {"format": "pt"})
    shutil.move("quantized.safetensors", "base/model.safetensors")
    mark_quantized(tmp_path / "base", quant_method="mxfp4")

    PolicyModel(load_model("base", torch.bfloat16, torch.device("cpu"))).save(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(AutoModelForCausalLM.from_pretrained("saved").model.layers[0].mlp.experts, name)
        assert weight.unique().tolist() == [0.125]


def test_a_model_in_fp8_trains_dequantised(tiny_folder, tmp_path, caplog):
    folder = shutil.copytree(tiny_folder, tmp_path / "base")
    tensors = load_file(tiny_folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], 0.125)
        tensors[name] = (tensors[name] * 8).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    mark_quantized(folder, quant_method="fp8", weight_block_size=[16, 16], activation_scheme="dynamic")

    checkpoint = sandgym.train(tiny_config(folder, learner={"lr": 1e-6}), steps=1).checkpoint()
    assert "trained and saved dequantised" in caplog.text
    name = "model.layers.0.mlp.up_proj.weight"
    saved = AutoModelForCausalLM.from_pretrained(checkpoint).get_parameter(name)
    torch.testing.assert_close(saved, tensors[name].float() / 8, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("method", "engine", "message"), [("awq", "embedded", "cannot be trained"), ("fp8", "vllm", "engine.sync=lora")]
)
def test_what_cannot_be_trained_is_refused_before_it_loads(tiny_folder, tmp_path, method, engine, message):
    folder = shutil.copytree(tiny_folder, tmp_path / "base")
    mark_quantized(folder, quant_method=method)
    with pytest.raises(sandgym.ConfigError, match=f"quantised by {method}.*{message}"):
        sandgym.train(tiny_config(folder, engine=engine))
