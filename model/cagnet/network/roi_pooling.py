"""RoI align. torchvision's CPU kernel is scalar and single-threaded, so inference there uses another."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

SAMPLING_RATIO = 2  # bilinear samples along each side of a bin


def align_regions(maps: Tensor, boxes: Tensor, size: int) -> Tensor:
    """(B, R, channels, size, size) bins of (B, R, 4) boxes in cells of (B, channels, rows, columns) maps."""
    if maps.is_cpu and not maps.requires_grad and boxes.numel():
        return _sum_weighted_cells(maps, boxes.detach(), size)
    batch_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand(*boxes.shape[:2], 1)
    rois = torch.cat([batch_indices, boxes], dim=-1).flatten(0, 1)
    return roi_align(maps, rois, size, 1, SAMPLING_RATIO, aligned=True).unflatten(0, boxes.shape[:2])


def _sum_weighted_cells(maps: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each bin is a weighted sum of cells, which `embedding_bag` computes for all channels at once."""
    batch_size, channels, rows, columns = maps.shape
    x_indices, x_weights = _compute_taps(boxes[..., 0::2], size, columns)
    y_indices, y_weights = _compute_taps(boxes[..., 1::2], size, rows)
    row_starts = (y_indices + rows * torch.arange(batch_size).int()[:, None, None, None]) * columns
    # Every pair of a row's tap and a column's. Broadcasting over so short a last axis would be slower.
    tap_count = x_indices.shape[-1]
    indices = row_starts.repeat_interleave(tap_count, -1).unsqueeze(3) + x_indices.tile(tap_count).unsqueeze(
        2
    )
    weights = y_weights.repeat_interleave(tap_count, -1).unsqueeze(3) * x_weights.tile(tap_count).unsqueeze(2)
    bins = functional.embedding_bag(
        indices.flatten(0, 3),
        maps.permute(0, 2, 3, 1).reshape(-1, channels),
        mode="sum",
        per_sample_weights=weights.flatten(0, 3),
    )
    return bins.view(*boxes.shape[:2], size, size, channels).movedim(-1, 2)


def _compute_taps(spans: Tensor, size: int, cell_count: int) -> tuple[Tensor, Tensor]:
    """For (..., 2) spans on one axis: the (..., size, taps) cells that each bin reads, and their weights."""
    fractions = (torch.arange(size * SAMPLING_RATIO) + 0.5) / (size * SAMPLING_RATIO)
    samples = spans[..., :1].lerp(spans[..., 1:], fractions).unflatten(-1, (size, -1)) - 0.5
    sample_weights = ((samples >= -1) & (samples <= cell_count)) / SAMPLING_RATIO
    samples = samples.nan_to_num().clamp(0, cell_count - 1)
    lower_indices, upper_weights = samples.int(), samples.frac() * sample_weights
    return (
        torch.cat([lower_indices, (lower_indices + 1).clamp(max=cell_count - 1)], dim=-1),
        torch.cat([sample_weights - upper_weights, upper_weights], dim=-1),
    )
