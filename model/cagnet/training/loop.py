"""The training loop."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import send_to_device
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader
from tqdm import tqdm

from cagnet.data.annotations import AnnotatedPhoto, compute_checksum, read_annotations
from cagnet.data.dataset import ExampleDataset, Inputs, collate_examples, iterate_batches
from cagnet.data.descriptions import TrainingData
from cagnet.data.labels import read_class_labels
from cagnet.errors import CagnetError
from cagnet.evaluation.meteor import Meteor
from cagnet.inference.captioner import Captioner
from cagnet.inference.greedy_decoding import GreedyDecoder
from cagnet.inference.pipeline import Model
from cagnet.inference.preparation import prepare_backbone, prepare_training_backbone
from cagnet.io.files import lock_for_writing, write_text
from cagnet.language.vocabulary import Vocabulary
from cagnet.network.backbone import compute_state_checksum
from cagnet.runtime.devices import autocast_on_cpu, choose_device
from cagnet.settings import Recipe, TrainingSettings
from cagnet.storage.terms import copy_terms
from cagnet.storage.weights import Weights
from cagnet.training.builder import build_objective, export_weights, restore_objective
from cagnet.training.inputs import create_inputs
from cagnet.training.name_inputs import NameInputs
from cagnet.training.objective import Objective
from cagnet.training.record import RunRecord, TrainingSet
from cagnet.training.report import Report, create_report, split_holdout
from cagnet.training.run import Run
from cagnet.training.teaching import select_descriptions
from cagnet.training.validation import compute_validation_scores, read_validation_photos

# Before this version, the backward pass of `roi_align` on MPS adds each gradient many times.
MIN_MPS_TORCHVISION = "0.29.1"
logger = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    dataset_paths: Sequence[Path],
    output_directory: Path,
    weights: str | Path | None = None,
    *,
    cpu: bool = False,
    meteor: Meteor | None = None,
    image_directory: Path | None = None,
) -> Report | None:
    """Train on the `train` split of each set. A run that exists in `output_directory` resumes.

    A recipe that teaches names returns a report on held-out photos, in the main process.
    """
    settings, run = recipe.training, Run(output_directory)
    device = choose_device("cpu" if cpu else None)
    check_training_device(device, settings)
    accelerator = Accelerator(
        cpu=device.type == "cpu",  # else CPU processes would not form a process group
        mixed_precision=settings.precision if device.type == "cuda" else "no",
        gradient_accumulation_steps=settings.accumulation,
        # With a location branch or a photo without regions, some parameters get no gradient.
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if settings.batch % (micro_batch_count := accelerator.num_processes * settings.accumulation):
        raise CagnetError(
            f"training.batch={settings.batch} must be a multiple of {micro_batch_count}, "
            "the process count × training.accumulation"
        )
    if len(settings.repeats) not in (0, len(dataset_paths)):
        raise CagnetError(
            f"training.repeats needs a value for each of the {len(dataset_paths)} training sets, or none"
        )

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(lock_for_writing(output_directory))
        sets = [
            TrainingData(
                read_annotations(directory, "train", image_directory=image_directory),
                read_class_labels(directory),
            )
            for directory in dataset_paths
        ]
        set_records = tuple(
            map(_describe_set, dataset_paths, (training_data.photos for training_data in sets))
        )
        holdout = validation_photos = read_validation_photos(
            dataset_paths, settings.validation_photos, image_directory
        )
        torch.manual_seed(recipe.seed)
        stored_record = run.read_record()
        if (
            stored_record
            and _uses_stored_recipe(stored_record, recipe)
            and (output_directory / "checkpoint.pt").exists()
        ):
            logger.warning("An earlier release started this run, which keeps the recipe in its run.json")
            objective, vocabulary = restore_objective(
                stored_record.recipe, Weights.open(output_directory), len(sets)
            )
            record = stored_record.model_copy(update={"data": set_records})
        else:
            if settings.teaches_names and not holdout:
                splits = [split_holdout(data.photos) for data in sets]
                sets = [data._replace(photos=photos) for data, (photos, _) in zip(sets, splits, strict=True)]
                holdout = [photo for _, photos in splits for photo in photos]
            objective, vocabulary = build_objective(recipe, sets, weights, accelerator.device)
            start_checksum = "" if settings.start == "scratch" else compute_state_checksum(objective.detector)
            record = RunRecord(recipe=objective.recipe, data=set_records, start=start_checksum)
        recipe = objective.recipe
        prepare_backbone(objective.backbone, accelerator.device)
        objective.to(accelerator.device).eval()

        compute_scores: Callable[[], dict[str, float]] = dict
        if accelerator.is_main_process:
            run.initialize(record)
            if validation_photos:
                generator = GreedyDecoder(objective.decoder, vocabulary)
                compute_scores = partial(
                    compute_validation_scores,
                    Model(recipe.variant, objective.finder, generator, vocabulary, objective.backbone),
                    validation_photos,
                    meteor or _start_meteor(stack),
                )
            if recipe.training.start != "scratch" or recipe.training.warm_start:
                copy_terms([Weights.open(weights).directory], output_directory / "weights")
        photos = [photo for training_data in sets for photo in training_data.photos]
        if recipe.training.teaches_names:
            photos = [select_descriptions(photo, objective.detector.taxonomy) for photo in photos]
        sources = [source for source, training_data in enumerate(sets) for _ in training_data.photos]
        backbone = prepare_training_backbone(objective.backbone)
        inputs: Inputs
        if objective.teacher and recipe.training.freeze_detector:
            is_labelled = [sets[source].labels is not None for source in sources]
            inputs = NameInputs(photos, is_labelled, backbone, objective.finder, objective.teacher)
        else:
            inputs = create_inputs(photos, backbone, objective.finder, recipe)
        accelerator.wait_for_everyone()
        labels, taxonomy = [training_data.labels for training_data in sets], objective.detector.taxonomy
        examples = ExampleDataset(inputs, sources, labels, vocabulary, taxonomy, recipe)
        _run_training_steps(objective, vocabulary, examples, compute_scores, accelerator, run, record)
        if not (settings.teaches_names and accelerator.is_main_process):
            return None
        before, after = (
            Captioner.load(source, str(accelerator.device)).model(recipe.variant)
            for source in (weights, output_directory)
        )
        report = create_report(before, after, holdout)
        write_text(output_directory / "report.json", report.model_dump_json(indent=1) + "\n")
        return report


def check_training_device(device: torch.device, settings: TrainingSettings) -> None:
    """Refuse a device that would compute wrong gradients. A frozen detector needs none."""
    version = TorchVersion(torchvision.__version__)
    if device.type == "mps" and settings.start != "detector" and version < MIN_MPS_TORCHVISION:
        raise CagnetError(
            f"torchvision {version} computes wrong roi_align gradients on MPS: to train a detector, "
            f"install torchvision>={MIN_MPS_TORCHVISION} or pass --cpu"
        )


def _uses_stored_recipe(stored_record: RunRecord, recipe: Recipe) -> bool:
    return stored_record.pinned and (stored_record.recipe.variant, stored_record.recipe.seed) == (
        recipe.variant,
        recipe.seed,
    )


def _start_meteor(stack: ExitStack) -> Meteor | None:
    try:
        return stack.enter_context(Meteor())
    except CagnetError as error:
        logger.warning("Validation scores the boxes only. %s", error)
        return None


def _run_training_steps(
    objective: Objective,
    vocabulary: Vocabulary,
    examples: ExampleDataset,
    compute_scores: Callable[[], dict[str, float]],
    accelerator: Accelerator,
    run: Run,
    record: RunRecord,
) -> None:
    recipe, settings = objective.recipe, objective.recipe.training
    trainable, is_main_process = objective.get_trainable_modules(), accelerator.is_main_process
    network, optimizer = accelerator.prepare(objective, _create_optimizer(trainable, settings))
    stateful = {"network": trainable, "optimizer": optimizer} | (
        {"scaler": accelerator.scaler} if accelerator.scaler else {}
    )
    checkpoint = run.load_checkpoint()
    for name in stateful.keys() & checkpoint.keys():
        stateful[name].load_state_dict(checkpoint[name])
    completed_steps, seconds = checkpoint.get("step", 0), checkpoint.get("seconds", 0.0)
    if is_main_process:
        run.rewind_log(checkpoint)

    sampler = iterate_batches(
        len(examples),
        settings,
        recipe.seed,
        completed_steps,
        accelerator.process_index,
        accelerator.num_processes,
    )
    on_gpu = accelerator.device.type == "cuda"
    collate_fn = partial(collate_examples, noise_size=objective.noise_size)
    batches = iter(
        DataLoader(
            examples,
            batch_sampler=sampler,
            collate_fn=collate_fn,
            num_workers=settings.workers,
            pin_memory=on_gpu,
        )
    )
    recent_values: defaultdict[str, list[float]] = defaultdict(list, checkpoint.get("recent", {}))
    steps = range(completed_steps + 1, settings.steps + 1)
    for step in (
        progress := tqdm(
            steps,
            recipe.variant,
            settings.steps,
            initial=completed_steps,
            disable=not is_main_process,
            mininterval=1,
        )
    ):
        started = time.perf_counter()
        trainable.train()
        torch.manual_seed(
            hash((recipe.seed, step, accelerator.process_index))
        )  # so that dropout is reproducible
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(settings, step)
        for _ in range(settings.accumulation):
            with accelerator.accumulate(network):
                batch = send_to_device(next(batches), accelerator.device, non_blocking=on_gpu)
                # Accelerate's precision holds for a process's life, which on a CPU may serve other recipes.
                with autocast_on_cpu(accelerator.device) if settings.precision == "bf16" else nullcontext():
                    terms = network(batch)
                accelerator.backward(terms["loss"])
                values = accelerator.reduce(torch.stack(list(terms.values())).detach(), "mean")
                if not values.isfinite().all():
                    raise CagnetError(f"the loss is not finite at step {step}; the last checkpoint is kept")
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(trainable.parameters(), settings.clip)
                optimizer.step()
                optimizer.zero_grad()
            for name, value in zip(terms, values.tolist(), strict=True):
                recent_values[name].append(value)
        if not is_main_process:
            continue
        recent_values["seconds"].append(time.perf_counter() - started)
        seconds += recent_values["seconds"][-1]

        is_last_step, scores = step == settings.steps, {}
        is_validation_step = is_last_step or step % settings.validate_every == 0
        if is_validation_step or step % settings.log_every == 0:
            entry = _create_log_entry(objective, step, seconds, recent_values)
            recent_values.clear()
            progress.set_postfix(loss=entry["loss"], refresh=False)
            trainable.eval()
            scores = compute_scores() if is_validation_step else {}
            run.append_log(entry | scores)
        if is_last_step or step % settings.save_every == 0:
            if not all(parameter.isfinite().all() for parameter in trainable.parameters()):
                raise CagnetError(f"the weights are not finite at step {step}; the last checkpoint is kept")
            export_weights(
                objective, vocabulary, [data.name for data in record.data], scores, run.directory / "weights"
            )
            states = {name: component.state_dict() for name, component in stateful.items()}
            run.save_checkpoint(states | {"step": step, "seconds": seconds, "recent": dict(recent_values)})


def compute_learning_rate(settings: TrainingSettings, step: int) -> float:
    warmup_factor = min(1, step / (settings.warmup + 1))
    if settings.schedule == "halving":
        return settings.learning_rate * warmup_factor * 0.5 ** ((step - 1) // settings.halve_every)
    return settings.learning_rate * min(warmup_factor, 1 - (step - 1) / settings.steps)


def _create_optimizer(module: torch.nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    # Biases, norms and fusion coefficients are not decayed.
    groups: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    for name, parameter in filter(lambda named: named[1].requires_grad, module.named_parameters()):
        groups[parameter.ndim > 1 and not name.endswith("bias")].append(parameter)
    options = [
        {"params": group, "weight_decay": settings.weight_decay * decay} for decay, group in groups.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(options, settings.learning_rate, momentum=0.9)
    return torch.optim.AdamW(options, settings.learning_rate, betas=(0.9, 0.98), fused=True)


def _create_log_entry(
    objective: Objective, step: int, seconds: float, recent_values: dict[str, list[float]]
) -> dict[str, Any]:
    """The means since the last entry, and the fusion coefficients now."""
    settings = objective.recipe.training
    entry = {name: sum(values) / len(values) for name, values in recent_values.items()}
    entry["photos_per_second"] = settings.batch / entry["seconds"]
    entry |= {"seconds": seconds, "learning_rate": compute_learning_rate(settings, step)}
    for label, stage in zip(objective.decoder.stage_names, objective.decoder.stages, strict=True):
        entry |= {
            f"fusion_{label}_{name}": value.item() for name, value in stage.fusion.get_coefficients().items()
        }
    return {"step": step} | {name: float(f"{value:.5g}") for name, value in entry.items()}


def _describe_set(directory: Path, photos: Sequence[AnnotatedPhoto]) -> TrainingSet:
    return TrainingSet(
        name=directory.resolve().stem,
        photos=len(photos),
        descriptions=sum(len(photo.phrases) for photo in photos),
        checksum=compute_checksum(photos),
    )
