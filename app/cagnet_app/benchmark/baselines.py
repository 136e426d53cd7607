"""The benchmark's baselines. Their weights are random, since only their time is measured."""

from collections.abc import Callable
from pathlib import Path

import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops import nms
from torchvision.transforms.functional import to_tensor

from cagnet.inference.encoding import ModelInput
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.inference.selection import PAPER_PROTOCOL
from cagnet.io.images import load_photo
from cagnet.language.attributes import build_vocabulary
from cagnet.language.taxonomy import Taxonomy
from cagnet.network.backbone import Backbone
from cagnet.network.boxes import clip_boxes
from cagnet.network.context import Targets
from cagnet.network.decoder import Decoder
from cagnet.network.detector import Detector
from cagnet.recipes import load_recipe

Pipeline = Callable[[Path], object]


def build_torchvision_detector(device: torch.device) -> Pipeline:
    """It only finds boxes."""
    detector = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, min_size=540, max_size=720)
    detector.eval().to(device)
    return lambda path: detector([to_tensor(load_photo(path).image).to(device)])[0]["boxes"].cpu()


def build_paper_pipeline(device: torch.device) -> Pipeline:
    """CAG-Net as published: VGG-16 at 720 pixels, all 300 proposals captioned, and then the last NMS."""
    recipe = load_recipe("paper-cag-net", ["language.tagged=false", "decoder.attributes=[]"])
    words = build_vocabulary({f"word{number}": 1 for number in range(recipe.language.words)}, recipe.language)
    backbone = Backbone(recipe.backbone, pretrained=False).eval().to(device)
    detector = Detector(recipe.detector, backbone, Taxonomy()).eval().to(device)
    decoder = Decoder(recipe.decoder, recipe.detector.width, words).eval().to(device)
    decoder.word_bias.data.zero_()
    generator = GreedyDecoder(decoder, words)

    def caption(path: Path) -> object:
        model_input = ModelInput.load(path, recipe.backbone)
        sizes = torch.tensor([model_input.size], dtype=torch.float32, device=device)
        maps, anchors = detector(backbone(model_input.pixels[None].to(device)), sizes)
        selected = detector.proposals.select_proposals(anchors, sizes, recipe.detector.proposal_overlap)
        context = detector.pool_context(maps, *selected)
        boxes, features = context.boxes[0], context.features[0]
        refined = detector.head(features, boxes)
        kept = nms(clip_boxes(refined.decode_boxes(), sizes), refined.logits[:, 0], PAPER_PROTOCOL.overlap)
        batch_indices = torch.zeros(len(boxes), dtype=torch.long, device=device)
        return generator(Targets(batch_indices, boxes, features, features[:, :0]), context).tokens[kept].cpu()

    return caption
