"""Measure the commands for scored files, and write the tables of docs/decisions.md.

    python benchmarks/decisions.py [SECTION ...] [--rows N] [--dry-run]

simulation: coverage of `estimate` on simulated judges.
errors:     false alarms and power of `compare` on simulated runs.
coverage:   coverage and width of `estimate` on the starters' scores of unseen rows. Needs PROBE_RT_DATA.
gate:       false alarms and power of `compare` on the correctness starter's scores. Needs PROBE_RT_DATA.
selection:  what `filter` and `rank` achieve with those scores. Needs PROBE_RT_DATA.
times:      the wall-clock time of each command on a million rows.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from pages import describe_cpu, format_markdown_table, update_docs_section
from processes import PROGRAM
from scipy.stats import norm, spearmanr

from probe_rt.analysis.comparison import compare_runs
from probe_rt.analysis.filtering import filter_rows
from probe_rt.analysis.ranking import rank_systems
from probe_rt.stats.intervals import UNIT_RANGE
from probe_rt.stats.prediction_powered import correct_mean

LABEL_COUNT = 100
COVERAGE_TRIAL_COUNT = 4000
GATE_TRIAL_COUNT = 1000
GATE_QUESTION_COUNT = 300
COVERAGE_HEADERS = ["coverage", "width", "labels only: width", "narrower by", "100 labels are worth"]
# A larger set is sampled by question. RAGTruth's limit is for each of its three tasks.
MAX_WORD_COUNTS = {"ragtruth": 70_000, "evouna_tq": 170_000, "wikiqa": 170_000}
# Starter, its aspect, and a set that it was not trained on.
UNSEEN_SETS = (
    ("groundedness", "supported", "ragtruth"),
    ("correctness", "correct", "evouna_tq"),
    ("relevance", "relevant", "wikiqa"),
)
TIMED_ASPECTS = ("semantic_consistency", "logicality", "informativeness", "fluency", "factuality")


class Sample(NamedTuple):
    scores: np.ndarray
    labels: np.ndarray  # of every row
    questions: np.ndarray


def simulate_rows(rng, question_count, rows_per_question, rate, noise):
    """A row passes if its latent quality is positive. The judge sees that quality with noise, and scores too low."""
    questions = np.repeat(np.arange(question_count), rows_per_question)
    quality = norm.ppf(rate) + (rng.normal(size=question_count)[questions] + rng.normal(size=len(questions))) / 2**0.5
    logits = 3 * (quality + noise * rng.normal(size=len(questions)) - 0.5) / max(1, noise)
    return Sample(1 / (1 + np.exp(-logits)), (quality > 0).astype(float), questions)


def measure_coverage(draw_sample: Callable[[np.random.Generator], Sample], truth: float) -> list[str]:
    """Return the cells under COVERAGE_HEADERS, where each trial labels random rows of a new sample."""
    rng = np.random.default_rng(0)
    results = []
    for _ in range(COVERAGE_TRIAL_COUNT):
        sample = draw_sample(rng)
        labels = np.full(len(sample.labels), np.nan)
        indices = rng.choice(len(labels), LABEL_COUNT, replace=False)
        labels[indices] = sample.labels[indices]
        mean = correct_mean(sample.scores, labels, sample.questions, UNIT_RANGE, UNIT_RANGE)
        results.append((mean.estimate.covers(truth), mean.estimate.width, mean.labels_only.width))
    coverage, width, label_width = np.mean(results, axis=0)
    equivalent_count = LABEL_COUNT * (label_width / width) ** 2
    return [
        f"{coverage:.1%}",
        f"{width:.3f}",
        f"{label_width:.3f}",
        f"{1 - width / label_width:.0%}",
        f"{equivalent_count:.0f}",
    ]


def run_simulation(options):
    rows = []
    for rate, noise in ((0.5, 0.3), (0.5, 1), (0.83, 0.3), (0.83, 1), (0.83, 100), (0.95, 0.5)):
        population = simulate_rows(np.random.default_rng(0), 20_000, 5, rate, noise)
        correlation = np.corrcoef(population.scores, population.labels)[0, 1]
        cells = measure_coverage(lambda rng, rate=rate, noise=noise: simulate_rows(rng, 400, 5, rate, noise), rate)
        rows.append([f"{rate:.2f}", f"{abs(correlation):.2f}", *cells])
    return format_markdown_table(rows, ["true rate", "judge's correlation with the label", *COVERAGE_HEADERS])


def create_run(scores):
    """Return rows from scores [questions, aspects]."""
    names = [f"aspect{index}_score" for index in range(scores.shape[1])]
    return [{"group": index, **dict(zip(names, row, strict=True))} for index, row in enumerate(scores.tolist())]


def measure_regression_rate(pairs: Iterator[tuple[np.ndarray, np.ndarray]]) -> str:
    verdicts = [compare_runs(create_run(baseline), create_run(candidate)).verdict for baseline, candidate in pairs]
    return f"{verdicts.count('regression') / len(verdicts):.1%}"


def run_errors(options):
    def simulate_pairs(question_count, aspect_count, drop, *, is_binary):
        """Both runs share each question's difficulty. Only the first aspect drops."""
        rng = np.random.default_rng(0)
        for _ in range(GATE_TRIAL_COUNT):
            difficulty = rng.normal(size=(question_count, 1))
            quality = norm.ppf(0.85) + (difficulty + rng.normal(size=(2, question_count, aspect_count))) / 2**0.5
            quality[1, :, 0] += norm.ppf(0.85 - drop) - norm.ppf(0.85)
            scores = 1 / (1 + np.exp(-3 * (quality + 0.5 * rng.normal(size=quality.shape))))
            yield tuple((scores > 0.5).astype(float) if is_binary else scores)

    rows = []
    for question_count, aspect_count, is_binary in (
        (20, 1, True),
        (20, 5, False),
        (300, 1, True),
        (300, 1, False),
        (300, 5, False),
    ):
        rates = [
            measure_regression_rate(simulate_pairs(question_count, aspect_count, drop, is_binary=is_binary))
            for drop in (0, 0.05, 0.1)
        ]
        rows.append([question_count, aspect_count, "0 or 1" if is_binary else "probabilities", *rates])
    return format_markdown_table(rows, ["questions", "aspects", "scores", "equal runs", "drop of 0.05", "drop of 0.10"])


def read_scored_set(starter, name):
    """Return the set's unseen rows with the starter's scores, which are cached on disk."""
    from starters import RAGTRUTH_SETS, load_test_records, open_starter, score_with_cache

    parts = RAGTRUTH_SETS if name == "ragtruth" else [name]
    records = [record for part in parts for record in load_test_records(part, MAX_WORD_COUNTS[name])]
    rows = [
        record | scores
        for record, scores in zip(records, score_with_cache(open_starter(starter), records), strict=True)
    ]
    names = [column for column, value in rows[0].items() if not isinstance(value, list | dict)]
    return pl.DataFrame({column: [row.get(column) for row in rows] for column in names}, strict=False)


def run_coverage(options):
    rows = []
    for starter, aspect, name in UNSEEN_SETS:
        frame = read_scored_set(starter, name).sort("group", maintain_order=True)
        _, starts, questions, counts = np.unique(
            frame["group"], return_index=True, return_inverse=True, return_counts=True
        )
        whole = Sample(frame[f"{aspect}_score"].to_numpy(), frame[aspect].to_numpy().astype(float), questions)

        def resample_questions(rng, whole=whole, starts=starts, counts=counts):
            drawn = rng.integers(len(starts), size=len(starts))
            new_questions = np.repeat(np.arange(len(drawn)), counts[drawn])
            offsets = np.arange(len(new_questions)) - np.searchsorted(new_questions, new_questions)
            indices = starts[drawn][new_questions] + offsets
            return Sample(whole.scores[indices], whole.labels[indices], new_questions)

        truth = whole.labels.mean()
        fixed_coverage = measure_coverage(lambda rng, whole=whole: whole, truth)[0]
        coverage, *cells = measure_coverage(resample_questions, truth)
        description = [f"`{starter}`", f"`{name}`, {len(frame):,}", f"{truth:.3f}", f"{whole.scores.mean():.3f}"]
        rows.append([*description, coverage, fixed_coverage, *cells])
    headers = ["starter", "set, rows", "true rate", "judge only", "coverage", "of the set's own rate"]
    return format_markdown_table(rows, [*headers, *COVERAGE_HEADERS[1:]])


def measure_gate(frame, column, baseline_system, candidate_system):
    """Return the two systems' means, and how often `compare` finds a regression between them and between equal runs."""
    grid = (
        frame.pivot("system", index="group", values=column, aggregate_function="mean")
        .select(baseline_system, candidate_system)
        .drop_nulls()
        .to_numpy()
    )

    def draw_pairs(*, is_shuffled):
        rng = np.random.default_rng(0)
        for _ in range(GATE_TRIAL_COUNT):
            sample = grid[rng.choice(len(grid), GATE_QUESTION_COUNT, replace=False)]
            if is_shuffled:  # each question's two answers go to the two runs at random
                sample = rng.permuted(sample, axis=1)
            yield sample[:, :1], sample[:, 1:]

    rates = [measure_regression_rate(draw_pairs(is_shuffled=is_shuffled)) for is_shuffled in (False, True)]
    return [f"{grid[:, 0].mean():.3f} to {grid[:, 1].mean():.3f}", *rates]


def run_gate(options):
    from starters import load_test_records

    # The whole set's labels order the systems, so that the order does not depend on the sample that is scored.
    labels = pl.DataFrame(load_test_records("evouna_tq", None), schema=["system", "correct"])
    *better_systems, worst = labels.group_by("system").mean().sort("correct", descending=True)["system"]
    frame = read_scored_set("correctness", "evouna_tq")
    rows = [
        [f"`{system}` to `{worst}`", f"`{column}`", *measure_gate(frame, column, system, worst)]
        for system in better_systems[:2]
        for column in ("correct_score", "correct_class", "correct")
    ]
    table = format_markdown_table(rows, ["systems", "column", "means", "regression found", "false alarms"])
    return f"{table}\n\nThe samples are drawn from {frame['group'].n_unique():,} questions."


def run_selection(options):
    from starters import SOURCES, predict_baseline

    rows = []
    for starter, aspect, name in UNSEEN_SETS:
        frame = read_scored_set(starter, name)
        labels = frame[aspect].to_numpy()
        overlap = predict_baseline(frame["response"], frame[SOURCES[starter]], labels, frame["group"].to_numpy())
        frame = frame.with_columns(overlap=overlap)
        columns = (f"{aspect}_score", "overlap")
        rates = [labels[filter_rows(frame, score=column, keep_top="20%").is_kept].mean() for column in columns]
        correlations = ["", ""]
        if "system" in frame.columns:
            orders = [
                np.argsort([entry.system for entry in rank_systems(frame, score=column).systems])
                for column in (aspect, *columns)
            ]
            correlations = [f"{spearmanr(orders[0], order)[0]:.2f}" for order in orders[1:]]
            correlations[0] += f" ({len(orders[0])} systems)"
        rows.append([f"`{starter}` on `{name}`", *(f"{rate:.1%}" for rate in (labels.mean(), *rates)), *correlations])
    headers = ["", "good rows", "in the top 20%", "by word overlap", "order of systems", "by word overlap"]
    return format_markdown_table(rows, headers)


def create_timed_frame(row_count, system_count, seed):
    """Return rows of about 800 bytes, as the reasoning starter scores them. About one in a thousand has a label."""
    rng = np.random.default_rng(seed)
    index = pl.int_range(row_count)
    scores = {f"{name}_score": rng.uniform(1, 5, row_count).round(6) for name in TIMED_ASPECTS}
    provenance = " ".join(["reasoning@0123456789ab", *(f"{name}:1..5:pass=4" for name in TIMED_ASPECTS)])
    return pl.DataFrame(scores).select(
        pl.format("s{}", index % system_count).alias("system"),
        pl.format("What is the answer to question {}?", index // system_count).alias("question"),
        pl.format("Some words, " * 30 + "{}.", index).alias("response"),
        pl.when(index % 1001 == 0).then(pl.col("fluency_score").round()).alias("fluency"),
        *scores,
        pl.sum_horizontal(*scores).round(6).alias("total_score"),
        (index % 20 > 0).alias("in_domain"),
        pl.lit(provenance).alias("probe_rt_judge"),
    )


def run_times(options):
    writers = {"jsonl": pl.DataFrame.write_ndjson, "parquet": pl.DataFrame.write_parquet, "csv": pl.DataFrame.write_csv}
    rows = []
    for suffix, write_frame in writers.items():
        commands = {
            "filter": [f"scored.{suffix}", "--keep-top=20%", f"--output=kept.{suffix}"],
            "rank": [f"scored.{suffix}"],
            "report": [f"scored.{suffix}", "--output=report.html"],
            "estimate": [f"scored.{suffix}", "--label=fluency"],
            "compare": [f"baseline.{suffix}", f"candidate.{suffix}", "--margin=0.1"],
        }
        with tempfile.TemporaryDirectory() as directory:
            for seed, (name, system_count) in enumerate({"scored": 10, "baseline": 1, "candidate": 1}.items()):
                write_frame(create_timed_frame(options.rows, system_count, seed), Path(directory) / f"{name}.{suffix}")
            rows.append([f".{suffix}"])
            for command, arguments in commands.items():
                start_time = time.perf_counter()
                subprocess.run([PROGRAM, command, *arguments], cwd=directory, capture_output=True, check=True)
                rows[-1].append(f"{time.perf_counter() - start_time:.1f}")
    table = format_markdown_table(rows, [f"seconds for {options.rows:,} rows", *(f"`{name}`" for name in commands)])
    return f"{table}\n\nOn {describe_cpu()}."


SECTIONS = {
    "simulation": run_simulation,
    "errors": run_errors,
    "coverage": run_coverage,
    "gate": run_gate,
    "selection": run_selection,
    "times": run_times,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the row count of the times section")
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and leave the docs as they are")
    options = parser.parse_args()
    for name in options.sections or SECTIONS:
        text = SECTIONS[name](options)
        if options.dry_run:
            print(text, flush=True)
        else:
            update_docs_section("decisions.md", name, text)


if __name__ == "__main__":
    main()
