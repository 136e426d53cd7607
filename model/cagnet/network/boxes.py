"""Box arithmetic that torchvision has only for flat lists."""

import math

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from cagnet.runtime.cuda_graph import is_capturing

# Faster R-CNN's offsets are multiplied by these, to bring their scale near 1.
CENTRE_WEIGHT, SCALE_WEIGHT = 5.0, 2.5
MAX_LOG_SCALE = math.log(64)
# Comparing all pairs of more boxes than this, for a whole batch at once, would take gigabytes.
MAX_PAIRWISE_BOXES = 1500
# Batched NMS is tested for convergence at the first interval. A CUDA graph cannot test, and runs the second
# count of iterations; the proposals of a photo need 9 to 21.
NMS_TEST_INTERVAL, CAPTURED_NMS_ITERATIONS = 8, 32


def apply_offsets(offsets: Tensor, boxes: Tensor) -> Tensor:
    """Move and scale (..., 4) boxes by Faster R-CNN's offsets."""
    shift, log_scale = offsets.float().chunk(2, dim=-1)
    centre = get_centres(boxes) + shift / CENTRE_WEIGHT * get_extents(boxes)
    half_size = (log_scale / SCALE_WEIGHT).clamp(max=MAX_LOG_SCALE).exp() * get_extents(boxes) / 2
    return torch.cat([centre - half_size, centre + half_size], dim=-1)


def compute_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """The offsets that take (..., 4) boxes to their targets."""
    shift = (get_centres(targets) - get_centres(boxes)) / get_extents(boxes)
    return torch.cat(
        [CENTRE_WEIGHT * shift, SCALE_WEIGHT * (get_extents(targets) / get_extents(boxes)).log()], dim=-1
    )


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to `sizes`, (..., 2) width and height, with a minimum side of one pixel."""
    start = torch.minimum(boxes[..., :2].clamp(min=0), sizes - 1)
    return torch.cat([start, boxes[..., 2:].clamp(start + 1, sizes)], dim=-1)


def get_centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_extents(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def compute_intersections(boxes: Tensor) -> Tensor:
    """(..., N, N): the intersection area of each pair of (..., N, 4) boxes."""
    rows, columns = boxes.unsqueeze(-2), boxes.unsqueeze(-3)
    start = torch.maximum(rows[..., :2], columns[..., :2])
    return (torch.minimum(rows[..., 2:], columns[..., 2:]) - start).clamp(min=0).prod(dim=-1)


def compute_pooling_logits(boxes: Tensor, rows: int, columns: int) -> Tensor:
    """For (..., 4) boxes in grid cells, a log-weight for each of the rows × columns cells. It is 0 at the
    box's centre and -2 at the middle of its edge."""
    centres, radii = (
        get_centres(boxes).chunk(2, dim=-1),
        (get_extents(boxes) / 2).clamp(min=0.5).chunk(2, dim=-1),
    )
    x_distances, y_distances = (
        ((torch.arange(count, device=boxes.device) + 0.5 - centre) / radius) ** 2
        for count, centre, radius in zip((columns, rows), centres, radii, strict=True)
    )
    return -2 * (y_distances.unsqueeze(-1) + x_distances.unsqueeze(-2)).flatten(-2)


def compute_coverage(boxes: Tensor, rows: int, columns: int) -> Tensor:
    """For (..., 4) boxes in grid cells, the fraction of each box in each of rows × columns cells."""
    x0, y0, x1, y1 = boxes.float().chunk(4, dim=-1)
    overlaps = []
    for count, start, end in ((columns, x0, x1), (rows, y0, y1)):
        edges = torch.arange(count, device=boxes.device)
        overlap = (torch.minimum(end, edges + 1) - torch.maximum(start, edges)).clamp(min=1e-9)
        overlaps.append(overlap / overlap.sum(dim=-1, keepdim=True))
    return (overlaps[1].unsqueeze(-1) * overlaps[0].unsqueeze(-2)).flatten(-2)


def compute_nms_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression of (B, N, 4) boxes, sorted by score: (B, N), true for those kept."""
    if boxes.is_cuda and boxes.shape[1] <= MAX_PAIRWISE_BOXES:
        return compute_nms_mask_batched(boxes, iou_threshold)
    keep_mask = torch.zeros_like(boxes[..., 0], dtype=torch.bool)
    scores = -torch.arange(boxes.shape[1], device=boxes.device, dtype=boxes.dtype)
    for keep_row, photo_boxes in zip(keep_mask, boxes, strict=True):
        keep_row.index_fill_(0, nms(photo_boxes, scores, iou_threshold), True)
    return keep_mask


def compute_nms_mask_batched(boxes: Tensor, iou_threshold: float) -> Tensor:
    """The same as a fixed point of matrix products, which avoids one GPU synchronization per photo."""
    suppresses = (
        torch.cat([box_iou(chunk, chunk) > iou_threshold for chunk in boxes.split(16)]).triu(1).half()
    )
    keep_mask = torch.ones_like(suppresses[:, :1])
    is_captured = is_capturing(boxes)
    while True:
        for _ in range(CAPTURED_NMS_ITERATIONS if is_captured else NMS_TEST_INTERVAL):
            previous, keep_mask = keep_mask, (keep_mask @ suppresses).eq_(0)
        if is_captured or torch.equal(previous, keep_mask):
            return keep_mask[:, 0].bool()


def gather_kept_indices(keep_mask: Tensor, limit: int | None) -> tuple[Tensor, Tensor]:
    """The padded (B, K) indices of each row's first `limit` true values, and their (B, K) valid mask."""
    max_count = None if is_capturing(keep_mask) else int(keep_mask.sum(dim=1).max())
    indices = (~keep_mask).argsort(stable=True)[:, :max_count][:, :limit]
    return indices, keep_mask.gather(1, indices)
