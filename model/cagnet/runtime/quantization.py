"""Rewrite an OpenVINO model's linear layers in int8, which x86 multiplies twice as fast as its floats.

Each token is quantized over its own range at run time, so nothing is calibrated and nothing is clipped.
Calibrated ranges would clip the neurons that respond to objects which the calibration photos lack.
"""

from typing import Any

import numpy as np

MAX_WEIGHT, MAX_ACTIVATION = 127, 255
MIN_RANGE = np.float32(1e-12)
# A least-squares fit of (Φ(x) - 1/2) / x for |x| <= 3.5, by descending power of x². The GELU that it gives is
# within 0.002 of the exact one, which is less than the error of quantizing its output.
GELU_COEFFICIENTS = np.array([9.411677e-6, -3.858241e-4, 6.45514e-3, -5.892624e-2, 0.3933372], np.float32)


def quantize_linear_layers(model: Any, ops: Any) -> None:
    """Rewrite in place each product of (batch, tokens, channels) inputs with a constant weight.

    `ops` is one of OpenVINO's operator sets.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul" and node.get_transpose_b():
            tokens, weight = node.input_value(0), node.input_value(1).get_node()
            if weight.get_type_name() == "Constant" and len(tokens.partial_shape) == 3:
                node.output(0).replace(_build_quantized_product(ops, tokens, weight.data).output(0))


def _build_quantized_product(ops: Any, tokens: Any, weight: np.ndarray) -> Any:
    """`tokens @ weight.T`, as range × (normalized tokens @ weight.T) + minimum × the weight's row sums."""
    integers, scales = _quantize_weight(weight)
    kernel = ops.multiply(
        ops.convert(ops.constant(integers[..., None, None]), "f32"), scales[:, None, None, None]
    )
    follows_gelu = tokens.get_node().get_type_name() == "Gelu"
    if follows_gelu:
        tokens = _build_polynomial_gelu(ops, tokens.get_node().input_value(0))
    minimum = ops.reduce_min(tokens, [2], keep_dims=True)
    value_range = ops.add(ops.subtract(ops.reduce_max(tokens, [2], keep_dims=True), minimum), MIN_RANGE)
    normalized = ops.multiply(ops.subtract(tokens, minimum), ops.divide(np.float32(1), value_range))
    quantized = ops.fake_quantize(normalized, *map(np.float32, (0, 1, 0, 1)), levels=MAX_ACTIVATION + 1)
    # On AVX2, OpenVINO has a fast int8 kernel for a 1×1 convolution, but none for a matrix product.
    maps = ops.transpose(ops.unsqueeze(quantized, [1]), [0, 3, 1, 2])
    maps = ops.convolution(maps, kernel, strides=[1, 1], pads_begin=[0, 0], pads_end=[0, 0], dilations=[1, 1])
    product = ops.squeeze(ops.transpose(maps, [0, 2, 3, 1]), [1])
    row_sums = scales * integers.sum(axis=1, dtype=np.float32)
    if follows_gelu:
        # OpenVINO keeps in float32 whatever reaches an output without passing through a matrix product. These
        # two would do so along the residual stream, and take the MLP's wide activations with them.
        identity = np.ones((1, 1), np.float32)
        minimum, value_range = (ops.matmul(part, identity, False, False) for part in (minimum, value_range))
    return ops.add(ops.multiply(product, value_range), ops.multiply(minimum, row_sums))


def _build_polynomial_gelu(ops: Any, inputs: Any) -> Any:
    """x × Φ(x) without the exponential and the division of `erf`. Beyond its fit, Φ is clamped to 0 or 1."""
    squares, (polynomial, *coefficients) = ops.multiply(inputs, inputs), GELU_COEFFICIENTS
    for coefficient in coefficients:
        polynomial = ops.add(ops.multiply(squares, polynomial), coefficient)
    return ops.multiply(inputs, ops.clamp(ops.add(ops.multiply(polynomial, inputs), np.float32(0.5)), 0, 1))


def _quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The integers of an (outputs, inputs) weight, and the scale of each row.

    AVX2 sums the products of two adjacent inputs in 16 bits, so it is each such pair of weights that must
    fit in int8. That halves the error of the usual remedy, 7-bit weights.
    """
    signed_parts = np.stack([weight, -weight]).clip(min=0)
    pair_sums = np.add.reduceat(signed_parts, range(0, weight.shape[1], 2), axis=2)
    scales = pair_sums.max(axis=(0, 2)).clip(min=MIN_RANGE) / MAX_WEIGHT
    return np.round(weight / scales[:, None]).astype(np.int8), scales
