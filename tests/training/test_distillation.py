"""`distill` and `distill_judge`, from a tiny teacher into a tiny random student."""

import json
import logging
import pickle
import shutil

import numpy as np
import pytest
from pytest import approx
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from probe_rt import Judge, pack_judge
from probe_rt.runtime.errors import ProbeError
from probe_rt.runtime.inputs import JudgeInput
from probe_rt.runtime.judge import Judge as RuntimeJudge
from probe_rt.training import distillation, distillation_probe, distillation_tuning, finetuning
from probe_rt.training.distillation import distill_judge
from probe_rt.training.evaluation import evaluate_judge
from probe_rt.training.fitting import fit_judge
from probe_rt.training.groups import find_unseen_rows
from tests.helpers.cli import assert_cli_error, run_cli_successfully
from tests.helpers.models import make_tiny_encoder
from tests.helpers.rows import make_graded_rows, write_jsonl

LABELED_ROWS = make_graded_rows(300, seed=1)
NEW_ROWS = make_graded_rows(100, seed=2)


def remove_labels(rows):
    return [{"question": row["question"], "response": row["response"]} for row in rows]


def make_pairs(count, seed):
    rows = make_graded_rows(4 * count, seed)
    sides = [sorted(pair, key=lambda row: row["grade"]) for pair in zip(rows[::2], rows[1::2], strict=True)]
    return [
        {"question": worse["question"], "chosen": better["response"], "rejected": worse["response"]}
        for worse, better in sides
        if worse["grade"] < better["grade"]
    ][:count]


def get_column(judge, rows, name):
    return np.array([scores[name] for scores in judge.score(rows)])


def select_unseen_rows(judge, rows):
    inputs = [JudgeInput(question=row["question"], response=row["response"]) for row in rows]
    return [rows[index] for index in find_unseen_rows(inputs, np.arange(len(rows)), judge.manifest)]


@pytest.fixture(scope="module")
def student_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("student") / "bert"
    return make_tiny_encoder(directory, num_hidden_layers=1)


@pytest.fixture(scope="module")
def distill(tmp_path_factory, private_cache, student_checkpoint, judge_directory):
    def run(rows, teacher=judge_directory, **options):
        defaults = {"backbone": student_checkpoint, "epochs": 3, "learning_rate": 1e-3, "threads": 1}
        defaults["output_directory"] = tmp_path_factory.mktemp("judges") / "student"
        return distill_judge(rows, teacher, **defaults | options)

    return run


@pytest.fixture(scope="module")
def student(distill):
    return distill(LABELED_ROWS)


@pytest.fixture(scope="module")
def unlabeled_student(distill):
    return distill(remove_labels(LABELED_ROWS))


@pytest.fixture(scope="module")
def preference_teacher(tmp_path_factory, private_cache, checkpoint):
    directory = tmp_path_factory.mktemp("judges") / "preference"
    return fit_judge(make_pairs(40, seed=3), output_directory=directory, backbone=checkpoint, layers=[2])


def test_student_has_teacher_columns_and_inputs(student, judge):
    assert student.columns == judge.columns
    assert student.manifest.aspects == judge.manifest.aspects
    assert student.manifest.inputs == judge.manifest.inputs


@pytest.mark.parametrize("column", ["grade_score", "grade_pass", "ok_score", "share_score", "flaws_score"])
def test_student_without_labels_matches_teacher_scores(unlabeled_student, judge, column):
    actual, expected = (get_column(model, NEW_ROWS, column) for model in (unlabeled_student, judge))
    assert np.abs(actual - expected).mean() < 0.3 * np.abs(expected - expected.mean()).mean()


@pytest.mark.parametrize("column", ["grade_class", "ok_class", "tier_class"])
def test_student_without_labels_matches_teacher_classes(unlabeled_student, judge, column):
    actual, expected = (get_column(model, NEW_ROWS, column) for model in (unlabeled_student, judge))
    assert np.mean(actual == expected) > 0.75


def test_report_with_labels_equals_scikit_learn_on_unseen_questions(student, judge):
    rows = select_unseen_rows(student, LABELED_ROWS)
    assert len(rows) == student.report.test_rows == 60
    comparison = student.report.aspects["grade"]
    teacher_value, student_value = (
        spearmanr([row["grade"] for row in rows], get_column(model, rows, "grade_score")).statistic
        for model in (judge, student)
    )
    assert comparison.basis == "labels"
    assert (comparison.teacher.value, comparison.student.value) == approx((teacher_value, student_value), abs=1e-4)
    assert comparison.retention.value == approx(student_value / teacher_value, abs=1e-4)
    expected_auroc = roc_auc_score([row["ok"] for row in rows], get_column(student, rows, "ok_score"))
    assert student.report.aspects["ok"].student.value == approx(expected_auroc, abs=1e-4)


def test_report_without_labels_gives_agreement_and_no_quality(unlabeled_student, judge):
    rows = select_unseen_rows(unlabeled_student, LABELED_ROWS)
    comparison = unlabeled_student.report.aspects["tier"]
    expected = np.mean(get_column(judge, rows, "tier_class") == get_column(unlabeled_student, rows, "tier_class"))
    assert (comparison.basis, comparison.teacher, comparison.student) == ("teacher", None, None)
    assert comparison.agreement.value == approx(expected, abs=1e-4)
    assert unlabeled_student.manifest.quality["aspects"] == {}


def test_report_on_teacher_training_rows_uses_its_stored_quality(distill, labelled, judge):
    comparison = distill(labelled).report.aspects["grade"]
    assert comparison.basis == "stored"
    assert comparison.teacher.value == judge.manifest.quality["aspects"]["grade"]["judge"]["spearman"]["value"]


def test_eval_of_student_excludes_tuning_questions_and_teacher_questions(student):
    rows = LABELED_ROWS + make_graded_rows(20)
    report = evaluate_judge(student, [{name: row[name] for name in ("question", "response", "grade")} for row in rows])
    assert report.row_count == student.report.test_rows
    assert report.aspects["grade"].judge == student.report.student_quality["grade"].judge


def test_distill_with_changed_test_labels_gives_same_scores(distill, student):
    test_questions = {row["question"] for row in select_unseen_rows(student, LABELED_ROWS)}
    rows = [row | {"grade": 6 - row["grade"]} if row["question"] in test_questions else row for row in LABELED_ROWS]
    assert distill(rows).score(NEW_ROWS) == student.score(NEW_ROWS)


def test_distill_with_label_weight_1_follows_labels_against_teacher(distill, monkeypatch):
    monkeypatch.setattr(distillation_probe, "MIN_CALIBRATION_LABELS", 30)
    rows = [row | {"ok": 1 - row["ok"]} for row in LABELED_ROWS]
    labels = [1 - row["ok"] for row in NEW_ROWS]
    assert roc_auc_score(labels, get_column(distill(rows, label_weight=1, epochs=1), NEW_ROWS, "ok_score")) > 0.9


def test_distill_with_preference_pairs_measures_pair_accuracy(distill, preference_teacher):
    comparison = distill(make_pairs(160, seed=5), preference_teacher).report.aspects["preference"]
    assert (comparison.basis, comparison.metric) == ("labels", "pair_accuracy")
    assert comparison.student.value > 0.85


def test_distill_preference_teacher_with_single_responses_keeps_its_scale(distill, preference_teacher):
    student = distill(remove_labels(LABELED_ROWS), preference_teacher)
    actual, expected = (get_column(model, NEW_ROWS, "preference_score") for model in (student, preference_teacher))
    assert np.abs(actual - expected).mean() < 0.1


@pytest.mark.parametrize(("field", "default_name"), [("reference", "ENTAILMENT_STUDENT"), ("id", "DEFAULT_STUDENT")])
def test_distill_without_backbone_chooses_it_by_the_source(
    tmp_path, monkeypatch, distill, checkpoint, student_checkpoint, field, default_name
):
    rows = [row | {field: f"stone {index}"} for index, row in enumerate(LABELED_ROWS[:80])]
    teacher = fit_judge(rows, "ok", output_directory=tmp_path / "teacher", backbone=checkpoint, layers=[2])
    monkeypatch.setattr(distillation, default_name, str(student_checkpoint))
    student = distill(rows, teacher, backbone=None, epochs=1)
    assert student.manifest.fitting["distillation"]["backbone"].endswith("bert")


def test_distill_after_interruption_resumes_to_same_student(distill, unlabeled_student, monkeypatch, caplog):
    compute_loss = distillation_tuning.compute_distillation_loss
    step_count = 0

    def compute_loss_until_interrupted(model, batch):
        nonlocal step_count
        step_count += 1
        if step_count == 6:
            raise KeyboardInterrupt
        return compute_loss(model, batch)

    def create_options(**options):
        return finetuning.FinetuningOptions(**options, checkpoint_interval_seconds=0)

    monkeypatch.setattr(distillation_tuning, "compute_distillation_loss", compute_loss_until_interrupted)
    monkeypatch.setattr(distillation, "FinetuningOptions", create_options)
    with pytest.raises(KeyboardInterrupt):
        distill(remove_labels(LABELED_ROWS))
    with caplog.at_level(logging.INFO, "probe_rt"):
        resumed = distill(remove_labels(LABELED_ROWS))
    assert "scores for 300 rows are in the cache" in caplog.text
    assert "Resuming from step 5 " in caplog.text
    assert resumed.score(NEW_ROWS) == unlabeled_student.score(NEW_ROWS)


def test_student_packed_or_pickled_gives_same_scores(student, tmp_path):
    expected = get_column(student, NEW_ROWS[:10], "grade_score")
    for copy in (Judge(pack_judge(student, tmp_path / "student.onnx")), pickle.loads(pickle.dumps(student))):
        assert get_column(copy, NEW_ROWS[:10], "grade_score") == approx(expected, abs=0.02)


def test_distill_command_with_decoder_student_and_long_row_prints_table(judge_directory, checkpoint, tmp_path):
    rows = remove_labels(LABELED_ROWS[:60])
    rows = [row | {"response": "good river " * 2200} if index == 0 else row for index, row in enumerate(rows)]
    rows[1]["response"] = ""
    result = run_cli_successfully(
        *(
            "distill",
            write_jsonl(tmp_path / "rows.jsonl", rows),
            "--judge",
            judge_directory,
            "-o",
            tmp_path / "student",
        ),
        *("--backbone", checkpoint, "--max-depth", 1, "--epochs", 1, "--save-checkpoint", tmp_path / "tuned"),
    )
    assert all(text in result.stdout for text in ("student / teacher", "rows a second", "megabytes", "agreement"))
    assert "Fine-tuning" in result.stderr
    assert "sample of their segments" in result.stderr
    assert RuntimeJudge(tmp_path / "student").manifest.depth == 1
    assert json.loads((tmp_path / "tuned/config.json").read_text())["model_type"] == "llama"


def test_distill_command_with_few_questions_names_minimum(judge_directory, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", LABELED_ROWS[:10])
    message = assert_cli_error("distill", path, "--judge", judge_directory, "-o", tmp_path / "student")
    assert "5 different questions" in message
    assert "--group-column" in message


def test_distill_into_teacher_directory_is_rejected(distill, judge_directory, tmp_path):
    teacher = shutil.copytree(judge_directory, tmp_path / "teacher")
    with pytest.raises(ProbeError, match="is the teacher"):
        distill(LABELED_ROWS, teacher, output_directory=teacher)


def test_distill_with_exported_backbone_is_rejected(distill, judge_directory):
    with pytest.raises(ProbeError, match="cannot be tuned"):
        distill(LABELED_ROWS, backbone=judge_directory)


@pytest.mark.parametrize(
    "options", [{"epochs": 0}, {"max_depth": 0}, {"learning_rate": float("nan")}, {"label_weight": 2}, {"seed": -1}]
)
def test_distill_with_invalid_setting_names_it(distill, options):
    with pytest.raises(ProbeError, match=f"`{next(iter(options))}="):
        distill(LABELED_ROWS, **options)
