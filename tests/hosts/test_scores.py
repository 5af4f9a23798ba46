"""Each host's scores against Python's. `make host` builds the C++ host, and `make test-hosts` builds and tests all."""

import json
import random
import re
import unicodedata
from functools import cache, partial

import numpy as np
import pytest

from probe_rt import Judge
from probe_rt.analysis.evidence import find_evidence
from probe_rt.judge import open_single_judge
from probe_rt.runtime.columns import Columns
from probe_rt.runtime.judge_files import read_manifest
from probe_rt.runtime.layouts import DEFAULT_NAMES, PREDICTION_NAMES
from probe_rt.runtime.responses import RESPONSE_PATTERNS
from probe_rt.starters import starter
from tests.helpers.hosts import (
    get_arm_command,
    get_java_command,
    get_node_command,
    get_windows_command,
    require_build_artifact,
    run_program,
    score_with_command,
    score_with_java,
)
from tests.helpers.rows import ROOT, load_parity_rows, read_jsonl

RELEASED_FILE = ROOT / "tests/data/format-1.onnx"
# These run the same onnxruntime kernels as Python does. The others round int8 activations differently.
SAME_KERNEL_HOSTS = ("cpp", "asan", "java")
INT8_TOLERANCE = 0.05  # of a score's range
# One starter for each architecture and set of inputs. The others need -m large.
QUICK_STARTERS = ("reasoning", "groundedness", "correctness", "relevance")
STARTERS = [
    pytest.param(name, marks=() if name in QUICK_STARTERS else pytest.mark.large)
    for name in sorted(path.parent.name for path in (ROOT / "src/probe_rt/starters").glob("*/judge.json"))
]
EVIDENCE_ROW = {
    "question": "When is the café open?",
    "context": ["The café opens at 8 and closes at 17.\r\n", "", "It is closed on Sundays.\n \nDogs are welcome."],
    "reference": "From 8 to 17, except on Sundays.",
    "response": "<think>Check the hours. Then answer.</think>\r\n😀 The cafe\u0301 opens at 8. "
    "It serves free lobster at midnight!\r\n---\r\n1. It is closed on Sundays. 老板是一只猫。<|im_end|>",
}
HOSTS = [
    "cpp",
    "java",
    "node",
    *(pytest.param(name, marks=pytest.mark.large) for name in ("asan", "arm", "windows")),
]


@pytest.fixture(params=HOSTS)
def host(request):
    return request.param


@pytest.fixture
def score_in_host(tmp_path, host):
    if host == "java":
        get_java_command()  # skips before a judge is packed
        return score_with_java
    commands = {
        "cpp": lambda: [require_build_artifact("probe-judge")],
        "asan": lambda: [require_build_artifact("asan/probe-judge")],
        "arm": lambda: get_arm_command(tmp_path),
        "windows": get_windows_command,
        "node": get_node_command,
    }
    return partial(score_with_command, commands[host]())


def approximate_rows(rows):
    return [pytest.approx(scores, abs=1e-3) for scores in rows]


def test_scores_of_released_file_equal_stored_ones(score_in_host):
    stored = read_jsonl((ROOT / "tests/data/format-1.jsonl").read_text(encoding="utf-8"))
    rows = [{name: row[name] for name in ("question", "context", "response") if name in row} for row in stored]
    actual = score_in_host(RELEASED_FILE, rows)
    assert [row | scores for row, scores in zip(stored, actual, strict=True)] == approximate_rows(stored)


@pytest.mark.parametrize("is_released", [True, False])
def test_scores_with_reasoning_markers_and_blanks_equal_pythons(score_in_host, tiny_packed_file, is_released):
    pieces = ["<think>", "</think>", "[THINK]", "[/THINK]", "</s>", "<|im_end|>", "good", "e\u0301", "`", "\u200b"]
    pieces += [" ", "\n", "\r\n", "\x1c", "\x01", "\u00ad"]
    rng = random.Random(0)
    responses = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(200)]
    responses.append("<think>" + "a < b\n" * 100_000 + "</think>good" + "<pad> " * 20_000)
    rows = [{"question": "cafe\u0301\r\n?", "response": response} for response in responses]
    packed_file = RELEASED_FILE if is_released else tiny_packed_file
    assert score_in_host(packed_file, rows) == approximate_rows(Judge(packed_file).score(rows))


def load_starter_rows(host):
    """Return rows with every input, the last of them longer than an encoder's window."""
    rows = [{"context": row["question"], "reference": row["response"][:40]} | row for row in load_parity_rows()]
    if host not in SAME_KERNEL_HOSTS:  # emulation and WebAssembly are slow
        return [*rows[::6], EVIDENCE_ROW]
    long_text = "\n".join(row["response"] for row in rows)
    long_row = rows[0] | {"context": [long_text[:1500], long_text[:500][::-1]], "response": long_text[:1200]}
    return [*rows, EVIDENCE_ROW, long_row]


@cache
def score_in_python(name, rows_json):
    return Judge(name, device="cpu").score(json.loads(rows_json))


@pytest.mark.parametrize("name", STARTERS)
def test_scores_of_starter_equal_pythons(score_in_host, host, pack_starter, name):
    rows = load_starter_rows(host)
    expected = score_in_python(name, json.dumps(rows))
    actual = score_in_host(pack_starter(name), rows)
    if host in SAME_KERNEL_HOSTS:
        assert actual == approximate_rows(expected)
        return
    for aspect in read_manifest(starter(name)).aspects:
        column = aspect.columns[0]
        errors = [abs(first[column] - second[column]) for first, second in zip(actual, expected, strict=True)]
        assert max(errors) <= INT8_TOLERANCE * np.ptp(aspect.scale), column


def test_unsupported_sentences_equal_pythons(score_in_host, host, pack_starter):
    judge = open_single_judge("groundedness", device="cpu")
    rows = load_starter_rows(host)[:-1] if host in SAME_KERNEL_HOSTS else [EVIDENCE_ROW]
    actual = score_in_host(pack_starter("groundedness"), rows, marks_sentences=True)
    margin = 1e-3 if host in SAME_KERNEL_HOSTS else 0.5  # a logit this close to the threshold may fall on either side
    for row, result in zip(rows, actual, strict=True):
        evidence = find_evidence(judge, Columns().extract_input(row, "row", judge.inputs))
        unclear = {
            item.sentence.strip() for item in evidence if abs(item.logit - judge.manifest.evidence_threshold) < margin
        }
        marked = [unicodedata.normalize("NFC", text) for text in result["unsupported_sentences"]]
        expected = [item.sentence.strip() for item in evidence if not item.supported]
        assert [text for text in marked if text not in unclear] == [text for text in expected if text not in unclear]
    assert "It serves free lobster at midnight!" in actual[-1]["unsupported_sentences"]


def test_probe_judge_without_required_input_names_it(probe_judge, pack_starter):
    result = run_program(probe_judge, pack_starter("groundedness"), stdin=b'{"response": "Yes."}')
    assert result.returncode == 1
    assert "requires a context" in result.stderr


def test_java_with_corrupt_file_throws(corrupt_packed_files):
    for path, message in corrupt_packed_files:
        assert re.search(f"IllegalArgumentException: .*{message}", run_program(*get_java_command(), path).stderr)


def test_generated_input_tables_equal_pythons():
    """After a change to these tables, run hosts/generate_tables.py."""
    cpp_tables = (ROOT / "hosts/cpp/src/input_tables.h").read_text()
    patterns = json.dumps(RESPONSE_PATTERNS, indent=2)
    assert patterns in cpp_tables
    assert patterns in (ROOT / "hosts/web/src/input-tables.js").read_text()
    assert json.dumps({**DEFAULT_NAMES, "prediction": PREDICTION_NAMES}) in cpp_tables.replace("\n", " ")
