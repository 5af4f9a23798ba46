"""`distill_judge`: fine-tune a small backbone on a teacher's scores, and save it as an ordinary judge."""

import logging
import math
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from probe_rt.export.backbone import export_backbone, get_default_depth, open_backbone
from probe_rt.export.checkpoint import Checkpoint, open_checkpoint
from probe_rt.io.sources import RowsLike
from probe_rt.judge import Judge, JudgeLike, open_single_judge
from probe_rt.kernels.arrays import BoolArray, Float64Array
from probe_rt.runtime import judge as runtime
from probe_rt.runtime.cache import get_cache_directory, hash_value
from probe_rt.runtime.columns import Columns
from probe_rt.runtime.devices import Device, check_device, get_thread_count
from probe_rt.runtime.errors import ProbeError, require_extra
from probe_rt.runtime.features import Feature
from probe_rt.runtime.files import atomic_directory
from probe_rt.runtime.judge_files import TOKENIZER, check_judge_overwrite_allowed, write_manifest
from probe_rt.runtime.manifest import FeatureConfig, Manifest
from probe_rt.runtime.progress import enable_progress, is_progress_enabled, track_progress
from probe_rt.runtime.tokenization import PromptEncoder, load_tokenizer

from .distillation_config import (
    DEFAULT_LABEL_WEIGHT,
    DEFAULT_LEARNING_RATE,
    DEFAULT_STUDENT,
    ENTAILMENT_STUDENT,
    MAX_BATCH_ROWS,
    MAX_BATCH_TOKENS,
    choose_epoch_count,
)

with require_extra("tune", "Distilling a judge"):
    from .assessment import assess_predictions
    from .base_head import Predictions
    from .baseline import create_baseline
    from .config import ThresholdRule
    from .cross_validation import limit_threads, take_predictions
    from .dataset import MIN_GROUP_COUNT, Dataset
    from .distillation_data import (
        Split,
        find_labeled_rows,
        find_rows_new_to_teacher,
        read_distillation_rows,
        score_with_teacher,
        split_rows,
    )
    from .distillation_probe import compute_targets, fit_student_probe
    from .distillation_report import DistillationReport, compare_aspect, has_enough_labels, measure_costs
    from .distillation_tuning import build_examples, select_tuning_device, tune_backbone
    from .evaluation import predict_with_judge
    from .feature_source import FeatureSource
    from .finetuning import FinetuningOptions
    from .groups import Fold, get_fitted_hashes, hash_prompt, sample_groups
    from .reports import AspectReport
    from .saving import convert_to_stored_report, fit_detector, save_judge
    from .stacking import NO_PAIRS
    from .steps import FeatureSet

logger = logging.getLogger(__name__)

MAX_PROBE_ROWS = 6000  # the tuned states are nearly linear in the targets, so more rows do not improve the probe
MIN_IN_DOMAIN_FRACTION = 0.5


class DistilledJudge(Judge):
    """A student that has just been distilled. `report` compares it with its teacher."""

    report: DistillationReport

    def __reduce__(self) -> tuple[Any, ...]:
        return Judge, *super().__reduce__()[1:]


@dataclass(frozen=True)
class TransferSet:
    """The rows that a student learns from and is measured on. Each array has a value for each row of `dataset`."""

    dataset: Dataset
    split: Split
    teacher: runtime.Judge
    teacher_predictions: Predictions
    is_new_to_teacher: BoolArray
    targets: list[Float64Array]  # for each aspect

    @property
    def threshold_rule(self) -> ThresholdRule:
        return ThresholdRule(**{name: self.teacher.manifest.fitting.get(name) for name in vars(ThresholdRule())})


def distill_judge(
    rows: RowsLike,
    teacher: JudgeLike,
    *,
    output_directory: str | os.PathLike[str],
    backbone: str | os.PathLike[str] | None = None,
    max_depth: int | None = None,
    epochs: int | None = None,
    learning_rate: float = DEFAULT_LEARNING_RATE,
    label_weight: float = DEFAULT_LABEL_WEIGHT,
    seed: int = 0,
    checkpoint_directory: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    group_column: str | None = None,
    threads: int | None = None,
    device: Device = "auto",
    show_progress: bool = False,
) -> DistilledJudge:
    """Distill `teacher` into `backbone`, write the student to `output_directory` and return it, with a `report`.

    `rows` is a list, a data frame, a dataset or a path. They need no labels, and any in columns named after the
    teacher's aspects are used with `label_weight`. `checkpoint_directory` also keeps the tuned transformers
    checkpoint. The same call resumes after an interruption. docs/distillation.md describes the other parameters.
    """
    _check_settings(max_depth, epochs, learning_rate, label_weight, seed)
    check_device(device)
    tuning_device = select_tuning_device(device)
    thread_count = get_thread_count(threads)
    directory = Path(output_directory)
    with enable_progress(enabled=show_progress), tempfile.TemporaryDirectory(prefix="probe-rt-") as temporary_path:
        teacher_judge = open_single_judge(teacher, threads, device)
        _check_outputs(directory, checkpoint_directory, teacher_judge)
        dataset = read_distillation_rows(rows, teacher_judge, columns, group_column)
        backbone = backbone or _choose_student_backbone(dataset)
        checkpoint = _open_student_checkpoint(backbone)
        depth = min(max_depth or get_default_depth(checkpoint.config), checkpoint.config.num_layers)
        # Exporting the untuned backbone finds any problem with it before the slow steps.
        untuned = open_backbone(os.fspath(backbone)).export(depth)
        feature_config = msgspec.structs.replace(
            untuned.create_feature_config(_list_features(dataset, checkpoint, depth), inputs=teacher_judge.inputs),
            segmentation=teacher_judge.manifest.segmentation,
        )
        encoder = PromptEncoder(load_tokenizer(untuned.directory / TOKENIZER), feature_config)

        transfer_set = _create_transfer_set(dataset, teacher_judge, label_weight, seed)
        indices = transfer_set.split.tuning
        inputs = [dataset.inputs[index] for index in indices]
        options = FinetuningOptions(
            epochs=epochs or choose_epoch_count(len(indices)),
            learning_rate=learning_rate,
            max_batch_examples=MAX_BATCH_ROWS,
            max_batch_tokens=MAX_BATCH_TOKENS,
            seed=seed,
        )
        run_key = hash_value([teacher_judge.fingerprint, checkpoint.name, depth, options, label_weight, inputs])
        resume_path = get_cache_directory("distillation") / f"{run_key.hex()}.pt"
        tuned_directory = Path(temporary_path) / f"{Path(checkpoint.name).name}-distilled"
        logger.info(
            "Tuning %d layers of %s on %s rows for %d epochs, on the %s. The same command resumes if it is stopped.",
            *(
                depth,
                checkpoint.name,
                f"{len(indices):,}",
                options.epochs,
                "CPU" if tuning_device.type == "cpu" else "GPU",
            ),
        )
        tune_backbone(
            checkpoint,
            depth,
            build_examples(encoder, inputs, np.hstack(transfer_set.targets)[indices]),
            options,
            tuned_directory,
            resume_path=resume_path,
            device=tuning_device,
            thread_count=thread_count,
            show_progress=is_progress_enabled(),
        )

        student_directory = Path(temporary_path) / "student"
        with limit_threads(thread_count):
            _write_student(transfer_set, tuned_directory, feature_config, student_directory, threads, device)
            student = runtime.Judge(student_directory, threads, device)
            report = _compare_judges(transfer_set, student, options.epochs)
        settings = {"backbone": checkpoint.name, "revision": checkpoint.revision, "label_weight": label_weight}
        settings |= {"learning_rate": learning_rate, "seed": seed}
        with atomic_directory(directory, check_judge_overwrite_allowed) as new_directory:
            shutil.copytree(student_directory, new_directory, dirs_exist_ok=True)
            write_manifest(new_directory, _complete_manifest(student.manifest, transfer_set, report, settings))
        if checkpoint_directory is not None:
            with atomic_directory(Path(checkpoint_directory), _check_empty) as new_directory:
                shutil.copytree(tuned_directory, new_directory, dirs_exist_ok=True)
        resume_path.unlink(missing_ok=True)
    judge = DistilledJudge(directory.absolute(), threads, device)
    judge.report = report
    return judge


def _check_settings(
    max_depth: int | None, epochs: int | None, learning_rate: float, label_weight: float, seed: int
) -> None:
    for name, count in (("max_depth", max_depth), ("epochs", epochs)):
        if count is not None and count < 1:
            raise ProbeError(f"`{name}={count}` must be at least 1.")
    if not 0 < learning_rate < math.inf:
        raise ProbeError(f"`learning_rate={learning_rate}` must be a finite number above 0.")
    if not 0 <= label_weight <= 1:
        raise ProbeError(f"`label_weight={label_weight}` must be from 0 to 1.")
    if not 0 <= seed < 2**32:
        raise ProbeError(f"`seed={seed}` must be from 0 to {2**32 - 1}.")


def _check_outputs(
    output_directory: Path, checkpoint_directory: str | os.PathLike[str] | None, teacher: runtime.Judge
) -> None:
    check_judge_overwrite_allowed(output_directory)
    if output_directory.resolve() == teacher.path.resolve():
        raise ProbeError(f"{output_directory} is the teacher, which the student would replace. Choose another output.")
    if checkpoint_directory is None:
        return
    _check_empty(Path(checkpoint_directory))
    first, second = sorted(Path(path).resolve() for path in (output_directory, checkpoint_directory))
    if second.is_relative_to(first):
        raise ProbeError("`checkpoint_directory` and `output_directory` overlap. Choose separate directories.")


def _check_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ProbeError(f"{directory} exists and is not empty. Choose another `checkpoint_directory`.")


def _choose_student_backbone(dataset: Dataset) -> str:
    """Return the default backbone: an entailment model if `dataset` has a source."""
    if not dataset.has_source:
        return DEFAULT_STUDENT
    logger.info(
        "The rows have a source to check against, so the student is %s, which is trained on entailment. "
        "`max_depth` or `backbone` gives a faster one.",
        ENTAILMENT_STUDENT,
    )
    return ENTAILMENT_STUDENT


def _open_student_checkpoint(backbone: str | os.PathLike[str]) -> Checkpoint:
    if open_backbone(os.fspath(backbone)).exported_layers:
        raise ProbeError(f"{backbone} holds exported weights, which cannot be tuned. Give `backbone` its checkpoint.")
    checkpoint = open_checkpoint(os.fspath(backbone))
    if checkpoint.adapter:
        raise ProbeError(f"{backbone} is a PEFT adapter. Merge it with PEFT, and give `backbone` the result.")
    return checkpoint


def _list_features(dataset: Dataset, checkpoint: Checkpoint, depth: int) -> list[Feature]:
    kinds = ["mean", "max", "last" if checkpoint.config.is_causal else "first"]
    if dataset.reads_input("context") or dataset.reads_input("reference"):
        kinds.append("overlap")
    return [Feature(kind, depth) for kind in kinds]


def _create_transfer_set(dataset: Dataset, teacher: runtime.Judge, label_weight: float, seed: int) -> TransferSet:
    predictions = score_with_teacher(teacher, dataset)
    in_domain_fraction = predictions["in_domain"][dataset.real_indices].mean()
    if in_domain_fraction < MIN_IN_DOMAIN_FRACTION:
        logger.warning(
            "Only %.0f%% of the rows are in the teacher's domain. The student will copy its scores, right or wrong.",
            100 * in_domain_fraction,
        )
    is_new = find_rows_new_to_teacher(dataset, teacher)
    targets = compute_targets(dataset, predictions, label_weight)
    return TransferSet(dataset, split_rows(dataset, is_new, seed), teacher, predictions, is_new, targets)


def _write_student(
    transfer_set: TransferSet,
    tuned_directory: Path,
    feature_config: FeatureConfig,
    output_directory: Path,
    threads: int | None,
    device: Device,
) -> None:
    """Export the tuned backbone, and fit the probe on the exported graph's own features."""
    split = transfer_set.split
    depth = feature_config.features[0].layer
    backbone = export_backbone(tuned_directory, tuned_directory.with_name("exported"), layers=[depth])
    sample = split.tuning[sample_groups(transfer_set.dataset.groups[split.tuning], MAX_PROBE_ROWS)]
    indices = np.concatenate([sample, split.calibration])
    dataset = replace(transfer_set.dataset, pairs=NO_PAIRS).take(indices)  # the targets hold what the pairs say
    batches = backbone.create_extractor(feature_config, threads, device).extract_batches(dataset.inputs)
    vectors = (vector for batch in batches for vector in batch)
    values = np.stack(list(track_progress("Extracting features", "row", vectors, len(dataset))))
    source = FeatureSource(backbone, feature_config, (feature_config.features,), frozenset({"overlap"}))
    features = FeatureSet(dataset, source, values)
    fitted = fit_student_probe(
        features,
        [targets[indices] for targets in transfer_set.targets],
        take_predictions(transfer_set.teacher_predictions, indices),
        np.arange(len(sample), len(indices)),
        transfer_set.threshold_rule,
    )
    save_judge(output_directory, features, fitted, {}, fit_detector(features, fitted))


def _compare_judges(transfer_set: TransferSet, student: runtime.Judge, epochs: int) -> DistillationReport:
    split = transfer_set.split
    teacher = transfer_set.teacher
    test = transfer_set.dataset.take(split.test)
    teacher_predictions = take_predictions(transfer_set.teacher_predictions, split.test)
    predictions = predict_with_judge(student, test)
    is_new = transfer_set.is_new_to_teacher[split.test]
    teacher_cost, student_cost = measure_costs([teacher, student], test.inputs)
    real_tuning_indices = np.intersect1d(split.tuning, transfer_set.dataset.real_indices)
    return DistillationReport(
        aspects={
            aspect.name: compare_aspect(aspect, test, teacher, teacher_predictions, predictions, is_new)
            for aspect in test.aspects
        },
        teacher=teacher_cost,
        student=student_cost,
        tuning_rows=len(real_tuning_indices),
        labeled_tuning_rows=int(find_labeled_rows(transfer_set.dataset)[real_tuning_indices].sum()),
        calibration_rows=len(split.calibration),
        test_rows=len(test),
        test_questions=len(np.unique(test.groups)),
        epochs=epochs,
        student_quality=_assess_student(transfer_set, predictions),
    )


def _assess_student(transfer_set: TransferSet, test_predictions: Predictions) -> dict[str, AspectReport]:
    """Measure the student against the test labels, beside the baseline that is fitted on the other rows' labels.

    If enough of them are on questions that the teacher was not fitted on, only those are used, as in the comparison.
    """
    dataset = transfer_set.dataset
    test_indices = transfer_set.split.test
    reports: dict[str, AspectReport] = {}
    for index, aspect in enumerate(dataset.aspects):
        single = replace(dataset, aspects=(aspect,), labels=dataset.labels[:, [index]])
        is_labeled = find_labeled_rows(single)
        is_measured = (is_labeled & transfer_set.is_new_to_teacher)[test_indices]
        if not has_enough_labels(single.take(test_indices[is_measured]), aspect):
            is_measured = is_labeled[test_indices]
        measured = single.take(test_indices[is_measured])
        if not has_enough_labels(measured, aspect):
            continue
        train_indices = np.setdiff1d(np.flatnonzero(is_labeled), test_indices)
        baseline = None
        if len(np.unique(dataset.groups[train_indices])) >= MIN_GROUP_COUNT:
            both = single.take(np.concatenate([train_indices, test_indices[is_measured]]))
            fold = Fold(*np.split(np.arange(len(both)), [len(train_indices)]))
            baseline = create_baseline(both, transfer_set.threshold_rule).fit_and_predict(fold)
        reports |= assess_predictions(
            measured, take_predictions(test_predictions, np.flatnonzero(is_measured)), baseline
        )
    return reports


def _complete_manifest(
    manifest: Manifest, transfer_set: TransferSet, report: DistillationReport, settings: dict[str, Any]
) -> Manifest:
    """Add the quality, the settings, and every question that reached the student, also through its teacher."""
    dataset = transfer_set.dataset
    teacher = transfer_set.teacher
    fitted_indices = np.setdiff1d(dataset.real_indices, transfer_set.split.test)
    hashes = {hash_prompt(dataset.inputs[index], manifest.inputs) for index in fitted_indices}
    quality = manifest.quality.copy()
    quality["aspects"] = {name: convert_to_stored_report(value) for name, value in report.student_quality.items()}
    distillation = {
        **settings,
        "teacher": {"name": teacher.name, "fingerprint": teacher.fingerprint},
        "epochs": report.epochs,
        "aspects": msgspec.to_builtins(report.aspects),
    }
    return msgspec.structs.replace(
        manifest,
        quality=quality,
        fitting=manifest.fitting | {"rows": len(fitted_indices), "distillation": distillation},
        fitted_questions=b"".join(sorted(hashes | get_fitted_hashes(teacher.manifest))),
        description=teacher.manifest.description,
    )
