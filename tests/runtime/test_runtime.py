"""Device choice and the OpenVINO engine."""

import subprocess
import sys

import pytest
import torch

from cagnet import CagnetError
from cagnet.runtime.compiled import CompiledFunction, Precision, can_compile, choose_precision
from cagnet.runtime.devices import choose_device

FLOAT32 = Precision("f32", int8=False)
needs_openvino = pytest.mark.skipif(not can_compile(torch.device("cpu")), reason="needs OpenVINO")


def test_an_accelerator_that_cannot_run_a_kernel_is_not_chosen(monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    assert choose_device(None).type == "cpu" and "meta failed" in caplog.text
    with pytest.raises(CagnetError, match="cannot use device meta"):
        choose_device("meta")


@needs_openvino
def test_a_compiled_function_equals_torch_and_is_cached_and_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))
    layer, inputs = torch.nn.Linear(4, 3).requires_grad_(False), torch.randn(5, 4)

    def run():
        return CompiledFunction(lambda: layer, lambda rows: (layer(rows).relu(),), "layer", FLOAT32)(inputs)[
            0
        ]

    assert torch.allclose(run(), layer(inputs).relu(), atol=1e-5)
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        assert torch.allclose(run(), layer(inputs).relu(), atol=1e-5)
    (blob,) = tmp_path.glob("compiled/*.blob")
    blob.unlink()
    blob.write_bytes(b"damaged")
    assert torch.allclose(run(), layer(inputs).relu(), atol=1e-5)


@needs_openvino
def test_int8_error_is_small_for_tokens_of_any_range_and_for_extreme_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 32, bias=False).requires_grad_(False)
    layer.weight[0], layer.weight[1] = 1, 0  # the first would saturate 16-bit sums of full-range weights
    tokens = torch.randn(1, 9, 64) * torch.logspace(-4, 4, 9)[:, None]
    tokens[0, 3], tokens[0, 4], tokens[0, 5, 1:] = 0, 7, tokens[0, 5].max()
    precision = FLOAT32._replace(int8=True)
    (actual,) = CompiledFunction(lambda: layer, lambda rows: (layer(rows),), "layer", precision)(tokens)
    errors, norms = (actual - layer(tokens)).norm(dim=-1), layer(tokens).norm(dim=-1)
    assert (errors <= 0.02 * norms + 1e-9).all()
    assert (errors > 1e-4 * norms).any()  # else it ran in float32


@needs_openvino
def test_the_polynomial_gelu_of_an_int8_mlp_is_accurate_at_any_scale(tmp_path, monkeypatch):
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))
    mlp = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Linear(64, 64, bias=False)).requires_grad_(False)
    mlp[1].weight.copy_(torch.eye(64))
    tokens = torch.linspace(-1, 1, 64) * torch.tensor([[[0.5], [2], [4], [8], [1000]]])
    tokens = torch.cat([tokens, tokens.clamp(max=0)], dim=1)
    precision = FLOAT32._replace(int8=True)
    (actual,) = CompiledFunction(lambda: mlp, lambda rows: (mlp(rows),), "mlp", precision)(tokens)
    expected = mlp(tokens)
    assert ((actual - expected).abs() <= 0.003 + expected.amax(dim=-1, keepdim=True) / 255).all()


@needs_openvino
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 1.0}], ids=str)
def test_compiled_attention_equals_torch(tmp_path, monkeypatch, options):
    monkeypatch.setenv("CAGNET_CACHE", str(tmp_path))
    torch.manual_seed(0)

    def attend(inputs):
        return (torch.nn.functional.scaled_dot_product_attention(*inputs.unbind(1), **options),)

    inputs = torch.randn(1, 3, 2, 9, 16)
    (actual,) = CompiledFunction(torch.nn.Identity, attend, "attention", Precision("bf16", int8=False))(
        inputs
    )
    assert torch.allclose(actual, attend(inputs)[0], atol=0.1)


@pytest.mark.parametrize(
    ("has_bfloat16", "float32_variable", "allow_int8", "expected"),
    [
        (False, "", True, ("f32", True)),
        (False, "", False, FLOAT32),
        (False, "1", True, FLOAT32),
        (True, "", True, ("bf16", True)),
        (True, "", False, ("bf16", False)),
        (True, "1", True, FLOAT32),
    ],
)
def test_the_compiled_precision(monkeypatch, has_bfloat16, float32_variable, allow_int8, expected):
    monkeypatch.setattr("cagnet.runtime.devices.has_native_bfloat16", lambda _: has_bfloat16)
    monkeypatch.setenv("CAGNET_FLOAT32", float32_variable)
    assert choose_precision(allow_int8=allow_int8) == expected


@needs_openvino
def test_openvino_is_imported_without_its_telemetry():
    code = "from cagnet.runtime.compiled import _import_openvino as load; print(load().tools.ovc.telemetry)"
    assert "telemetry_stub" in subprocess.check_output([sys.executable, "-c", code], text=True)
