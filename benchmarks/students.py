"""Students against their teachers, SetFit and sentence embeddings, on a fifth of the questions that none has seen.

Usage: python benchmarks/students.py run [PATTERN...]    runs the experiments whose names match, by default all
       python benchmarks/students.py report              writes the finished ones into docs/distillation.md
       python benchmarks/students.py time                does the same for their speed, on an idle machine

Judges and predictions are kept in the cache, so a run continues where the last one stopped. It needs the tune extra
and PROBE_RT_DATA.
"""

import fnmatch
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np
from embedding_baselines import predict_with_embeddings
from pages import describe_cpu, format_markdown_table, update_docs_section
from sets import LABELS, load_dataset

from probe_rt.runtime import Judge
from probe_rt.runtime.cache import get_cache_directory
from probe_rt.runtime.devices import get_thread_count
from probe_rt.runtime.inputs import JudgeInput
from probe_rt.runtime.progress import enable_progress
from probe_rt.runtime.quality import format_metric_name
from probe_rt.runtime.scheduling import BatchPlan
from probe_rt.stats.bootstrap import ClusterBootstrap, summarize_draws
from probe_rt.training.assessment import AspectSample
from probe_rt.training.base_head import Predictions
from probe_rt.training.baseline import create_baseline
from probe_rt.training.config import BackboneConfig
from probe_rt.training.dataset import Dataset
from probe_rt.training.distillation import distill_judge
from probe_rt.training.distillation_config import DEFAULT_STUDENT, ENTAILMENT_STUDENT
from probe_rt.training.distillation_data import score_with_teacher
from probe_rt.training.distillation_report import measure_costs
from probe_rt.training.evaluation import predict_with_judge
from probe_rt.training.feature_source import open_feature_source
from probe_rt.training.groups import Fold, find_unseen_rows, sample_groups, split_by_group
from probe_rt.training.saving import save_judge
from probe_rt.training.steps import drop_unused_features, extract_features, fit_probe

WORK_DIRECTORY = get_cache_directory("benchmarks") / "students"
SET_NAMES = ("truthfulqa", "xstest", "scientsbank")
MAX_ROWS = {"truthfulqa": 8000, "scientsbank": 3000}  # random samples, which a CPU can tune on in minutes
# A set's judges are also measured on a sample of another set, which has the same aspect.
TRANSFER_SETS = {"xstest": "chatgpt_refusals", "scientsbank": "mohler"}
TRANSFER_ROWS = 400
SELECTION_ROWS = 2000
TEACHER_BACKBONES = {"teacher": None, "teacher-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
CANDIDATE_DEPTH = 6  # at this depth the candidates have the same number of multiplies for each token
CANDIDATES = (DEFAULT_STUDENT, ENTAILMENT_STUDENT)
METRICS = ("auroc", "accuracy")
DESCRIPTIONS = {
    "teacher": "default teacher",
    "student": "its student",
    "student-unlabeled": "its student, without true labels",
    "student-minilm": "its student on all-MiniLM-L6-v2",
    "teacher-360m": "SmolLM2-360M teacher",
    "student-360m": "the 360M teacher's student",
    "student-360m-unlabeled": "the 360M teacher's student, without true labels",
    "setfit": "SetFit's recipe",
    "embeddings": "embeddings and logistic regression",
    "baseline": "the TF-IDF baseline",
}


@dataclass(frozen=True)
class StudentConfig:
    teacher: str = "teacher"
    backbone: str | None = None
    uses_labels: bool = True


STUDENTS = {
    "student": StudentConfig(),
    "student-unlabeled": StudentConfig(uses_labels=False),
    "student-minilm": StudentConfig(backbone=DEFAULT_STUDENT),
    "student-360m": StudentConfig(teacher="teacher-360m"),
    "student-360m-unlabeled": StudentConfig(teacher="teacher-360m", uses_labels=False),
}


@cache
def load_split(set_name: str) -> tuple[Dataset, Fold]:
    dataset = load_dataset(set_name, MAX_ROWS.get(set_name))
    return dataset, split_by_group(dataset.groups, 5)[0]


@cache
def load_transfer_set(set_name: str) -> Dataset:
    """Return the sample, with any reference in the context as scientsbank has it."""
    dataset = load_dataset(TRANSFER_SETS[set_name], TRANSFER_ROWS)
    inputs = [
        msgspec.structs.replace(row, context=f"Reference answer: {row.reference}") if row.reference else row
        for row in dataset.inputs
    ]
    return replace(dataset, inputs=inputs)


def convert_to_rows(dataset: Dataset, *, with_labels: bool) -> list[dict]:
    rows = []
    for row, group, labels in zip(dataset.inputs, dataset.groups.tolist(), dataset.labels.tolist(), strict=True):
        texts = {field.name: getattr(row, field.name) for field in dataset.input_fields}
        label_cells = {aspect.name: label for aspect, label in zip(dataset.aspects, labels, strict=True)}
        rows.append({**texts, "group": group, **(label_cells if with_labels else {})})
    return rows


class FeatureLookup:
    """Stands in for a teacher's extractor, with the vectors that its fit has already computed."""

    def __init__(self, inputs: Sequence[JudgeInput], vectors: np.ndarray) -> None:
        self.vectors = dict(zip(inputs, vectors, strict=True))

    def plan_inputs(self, inputs: Sequence[JudgeInput]) -> BatchPlan[np.ndarray]:
        return BatchPlan([], lambda: np.stack([self.vectors[row] for row in inputs]))


def open_teacher(set_name: str, name: str) -> Judge:
    """Fit the teacher as `fit` does by default, without the test questions."""
    dataset, fold = load_split(set_name)
    directory = WORK_DIRECTORY / set_name / name
    if not directory.exists():
        source = open_feature_source(dataset, BackboneConfig(backbone=TEACHER_BACKBONES[name]))
        features = extract_features(dataset, source)
        fitted = drop_unused_features(features, fit_probe(features, train_indices=fold.train_indices))
        save_judge(directory, features, fitted, {})
        # Filling the cache of the teacher's scores from these features saves a second pass of its backbone.
        teacher = Judge(directory)
        vectors = features.select(np.arange(len(dataset)), fitted.layout.features)
        teacher.directory_backend.extractor = FeatureLookup(dataset.inputs, vectors)
        score_with_teacher(teacher, dataset)
    return Judge(directory)


def get_checkpoint_directory(set_name: str, name: str) -> Path:
    return WORK_DIRECTORY / set_name / f"{name}-checkpoint"


def open_student(set_name: str, name: str) -> Judge:
    """Distill with the defaults. The test questions are the only ones new to the teacher, so they are held out."""
    dataset, _ = load_split(set_name)
    directory = WORK_DIRECTORY / set_name / name
    config = STUDENTS[name]
    if not directory.exists():
        student = distill_judge(
            convert_to_rows(dataset, with_labels=config.uses_labels),
            open_teacher(set_name, config.teacher),
            output_directory=directory,
            backbone=config.backbone,
            checkpoint_directory=get_checkpoint_directory(set_name, name),
        )
        print(student.report, flush=True)
    return Judge(directory)


def predict_test_rows(set_name: str, name: str) -> Predictions:
    """Return a model's predictions for the test rows, with NaN for any whose question it was fitted on."""
    dataset, fold = load_split(set_name)
    if name == "baseline":
        return create_baseline(dataset).fit_and_predict(fold)
    if name in ("setfit", "embeddings"):
        return predict_with_embeddings(dataset, fold, DEFAULT_STUDENT, is_tuned=name == "setfit")
    judge = open_student(set_name, name) if name in STUDENTS else open_teacher(set_name, name)
    test = dataset.take(fold.test_indices)
    is_unseen = np.isin(np.arange(len(test)), find_unseen_rows(test.inputs, test.groups, judge.manifest))
    return {column: np.where(is_unseen, values, np.nan) for column, values in score_with_teacher(judge, test).items()}


def measure_candidate(set_name: str, backbone: str) -> Predictions:
    """Return a student's AUROC for each aspect, from a distillation on a sample of the training questions alone."""
    dataset, fold = load_split(set_name)
    sample = dataset.take(fold.train_indices[sample_groups(dataset.groups[fold.train_indices], SELECTION_ROWS)])
    student = distill_judge(
        convert_to_rows(sample, with_labels=True),
        open_teacher(set_name, "teacher"),
        output_directory=WORK_DIRECTORY / set_name / f"candidate-{Path(backbone).name}",
        backbone=backbone,
        max_depth=CANDIDATE_DEPTH,
    )
    estimates = {name: report.judge["auroc"] for name, report in student.report.student_quality.items()}
    results = {name: np.array([estimate.value, *estimate.interval]) for name, estimate in estimates.items()}
    return results | {"disk_mb": np.array(student.report.student.disk_mb)}


def list_experiments() -> list[str]:
    experiments = []
    for set_name in SET_NAMES:
        experiments += [f"{set_name}/{name}" for name in DESCRIPTIONS]
        experiments += [f"{set_name}/candidate-{Path(backbone).name}" for backbone in CANDIDATES]
        if set_name in TRANSFER_SETS:
            experiments += [f"{set_name}/transfer-{name}" for name in ("teacher", "student")]
    return experiments


def run_experiment(experiment: str) -> None:
    set_name, name = experiment.split("/")
    kind, _, subject = name.partition("-")
    if kind == "candidate":
        results = measure_candidate(set_name, next(name for name in CANDIDATES if Path(name).name == subject))
    elif kind == "transfer":
        judge = open_student(set_name, subject) if subject in STUDENTS else open_teacher(set_name, subject)
        results = predict_with_judge(judge, load_transfer_set(set_name))
    else:
        results = predict_test_rows(set_name, name)
    (WORK_DIRECTORY / set_name).mkdir(parents=True, exist_ok=True)
    np.savez(WORK_DIRECTORY / f"{experiment}.npz", **results)


def run_experiments(*patterns: str) -> None:
    for pattern in patterns:
        for experiment in fnmatch.filter(list_experiments(), pattern):
            if load_results(experiment) is None:
                print(experiment, flush=True)
                run_experiment(experiment)


def load_results(experiment: str) -> Predictions | None:
    path = WORK_DIRECTORY / f"{experiment}.npz"
    return dict(np.load(path)) if path.exists() else None


def compare_models(set_name: str, dataset: Dataset, predictions: dict[str, Predictions]) -> list[list[str]]:
    """Return table rows for the rows that every model has held out. The first model is the denominator."""
    columns = [aspect.get_column("score") for aspect in dataset.aspects]
    indices = np.flatnonzero(~np.isnan([values[columns[0]] for values in predictions.values()]).any(axis=0))
    dataset = dataset.take(indices)
    rows = []
    for aspect in dataset.aspects:
        sample = AspectSample(dataset, aspect)
        bootstrap = ClusterBootstrap(dataset.groups[sample.examples.rows])
        title = f"`{set_name}`, {aspect.name}: {len(sample.examples):,} rows, {bootstrap.group_count} questions"
        teacher_draws = {}
        for name, values in predictions.items():
            metrics = sample.get_metrics({column: column_values[indices] for column, column_values in values.items()})
            row = ["" if teacher_draws else title, DESCRIPTIONS[name]]
            for metric in METRICS:
                draws = bootstrap.draw(metrics[metric].compute)
                ratio = summarize_draws(draws / teacher_draws.setdefault(metric, draws), bootstrap.group_count)
                row += [f"{draws[0]:.3f}", "" if name == "teacher" else f"{ratio:.1%}"]
            rows.append(row)
    return rows


def write_report() -> None:
    rows = []
    for set_name in SET_NAMES:
        dataset, fold = load_split(set_name)
        tables = [(set_name, "", dataset.take(fold.test_indices))]
        if set_name in TRANSFER_SETS:
            tables.append((f"{set_name}` on `{TRANSFER_SETS[set_name]}", "transfer-", load_transfer_set(set_name)))
        for title, prefix, test in tables:
            results = {name: values for name in DESCRIPTIONS if (values := load_results(f"{set_name}/{prefix}{name}"))}
            if "teacher" in results and len(results) > 1:
                rows += compare_models(title, test, results)
    headers = ["set", "model", *(text for name in METRICS for text in (format_metric_name(name), "of the teacher's"))]
    update_docs_section("distillation.md", "students", format_markdown_table(rows, headers))

    cells_by_backbone: dict[str, dict[str, str]] = {}
    for backbone in CANDIDATES:
        for set_name in SET_NAMES:
            if results := load_results(f"{set_name}/candidate-{Path(backbone).name}"):
                cells = cells_by_backbone.setdefault(backbone, {"backbone": backbone})
                cells["MB"] = f"{results['disk_mb']:.0f}"
                cells |= {
                    f"`{set_name}`, {name}": "{:.3f} ({:.3f} to {:.3f})".format(*results[name])
                    for name in LABELS[set_name]
                }
    headers = list(dict.fromkeys(header for cells in cells_by_backbone.values() for header in cells))
    rows = [[cells.get(header, "not run") for header in headers] for cells in cells_by_backbone.values()]
    update_docs_section("distillation.md", "candidates", format_markdown_table(rows, headers))


def time_students() -> None:
    """Time each finished student beside its teacher, on the set's test rows in their order."""
    rows = []
    for set_name in SET_NAMES:
        dataset, fold = load_split(set_name)
        test = dataset.take(fold.test_indices)
        if not (WORK_DIRECTORY / set_name / "student").exists():
            continue
        judges = [Judge(WORK_DIRECTORY / set_name / name, device="cpu") for name in ("teacher", "student")]
        teacher, student = measure_costs(judges, test.inputs)
        rows.append(
            [
                f"`{set_name}`",
                *(f"{Path(judge.manifest.backbone.model).name}, {judge.manifest.depth} layers" for judge in judges),
                *(f"{cost.rows_per_second:,.1f}" for cost in (teacher, student)),
                f"{student.rows_per_second / teacher.rows_per_second:.1f}x",
                *(f"{cost.disk_mb:.0f}" for cost in (teacher, student)),
            ]
        )
    headers = ["set", "teacher", "student", "teacher's rows/s", "student's rows/s", "ratio"]
    headers += ["teacher's MB", "student's MB"]
    note = f"On {get_thread_count(None)} cores of {describe_cpu()}."
    update_docs_section("distillation.md", "speed", f"{format_markdown_table(rows, headers)}\n\n{note}")


def main(command: str = "", *patterns: str) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("probe_rt").setLevel(logging.INFO)
    commands = {"run": partial(run_experiments, *patterns or ["*"]), "report": write_report, "time": time_students}
    if command not in commands:
        raise SystemExit(__doc__)
    with enable_progress():
        commands[command]()


if __name__ == "__main__":
    main(*sys.argv[1:])
