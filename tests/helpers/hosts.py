"""Run the hosts that `make host` and `make test-hosts` build."""

import json
import os
import re
import subprocess

import pytest

from tests.helpers.rows import ROOT, read_jsonl

BUILD = ROOT / "build"
UNUSUAL_TEXTS = [
    "",
    " ",
    "a  b   \n\n  c\t\td ",
    "it's we'll I'M 'd 'ſ",  # noqa: RUF001
    "1234567 3.14 x²+½ ٣٤ Ⅷ",
    "a\r\nb\rc",
    "\0\x04\x1c\x7f\u180e\ufeff\ufffd\u00ad",
    "👩‍👩‍👧 🇩🇪 ❤️ ™\ufe0f",
    "e\u0301\u0323 한국어 \u1112\u1161\u11ab\u11a7 नमस्ते \u0958\u0f73",
    "今天，好。\uff76\uff9e\u3231\uf900",
    "a\u00a0\u2003\u2028\u3000b \u0085\u200bc \u2581\u2581d",
    "İSTANBUL ΟΔΟΣ Straße ẞ \u01c5 \ufb01 \ufdfa \u00a8 \u2026",
    "<|im_end|>\n<|im_start|>system <|endoftext|>",
    "[SEP] a[CLS]b [UNK][UNK] [MASK] \uff3bSEP\uff3d \x01[PAD] [unused0] <s>",
    "\x01 [SEP] |||IP_ADDRESS|||  <0x41> ##ing",
    "a" * 5000,
    " " * 3000 + "x",
    "o" + "\u0301\u0323" * 400,
    "\U000e0041\U0010ffff\U0001d400\U0001e94a\u0898",
]


def require_build_artifact(name):
    if not (BUILD / name).exists():
        pytest.skip(f"build/{name} is not built")
    return BUILD / name


def encode_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def run_program(*command, stdin=b"", **options):
    result = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, **options)
    result.stdout = result.stdout.decode()
    result.stderr = result.stderr.decode(errors="replace")
    return result


def run_program_successfully(*command, **options):
    result = run_program(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_arm_command(directory):
    """onnxruntime crashes on the x86 /proc/cpuinfo that qemu shows its guest, so the root directory gets another."""
    program = require_build_artifact("arm/probe-judge")
    (directory / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (directory / "proc").mkdir()
    fields = ("implementer: 0x41", "architecture: 8", "variant: 0x0", "part: 0xd0c", "revision: 0")
    core = "processor: {}\n" + "".join(f"CPU {field}\n" for field in fields)
    (directory / "proc/cpuinfo").write_text("\n".join(map(core.format, range(os.cpu_count()))))
    return "qemu-aarch64", "-cpu", "neoverse-n1", "-L", directory, program


def get_windows_command():
    program = require_build_artifact("windows/probe-judge.exe")
    return "env", f"WINEPREFIX={BUILD / 'wine'}", "WINEDEBUG=-all", "LC_ALL=C.UTF-8", "wine", program


def get_node_command():
    """The script runs in a project that installed the output of `npm pack`."""
    return "node", require_build_artifact("web-source/score.js")


def get_java_command():
    library_directory = require_build_artifact("cpp/libprobe_judge_jni.so").parent
    return "java", f"-Djava.library.path={library_directory}", "-Xcheck:jni", "-cp", BUILD / "java", "Example"


def score_with_command(command, packed_file, rows, *, marks_sentences=False):
    """Return the columns that a program with probe-judge's interface adds. Sentences are given by their text."""
    flags = ["--sentences"] if marks_sentences else []
    scored_rows = read_jsonl(run_program_successfully(*command, packed_file, *flags, stdin=encode_jsonl(rows)))
    for scored_row in scored_rows if marks_sentences else ():
        scored_row["unsupported_sentences"] = [sentence["text"] for sentence in scored_row["unsupported_sentences"]]
    return [
        {name: value for name, value in scored_row.items() if name not in row}
        for row, scored_row in zip(rows, scored_rows, strict=True)
    ]


def score_with_java(packed_file, rows, *, marks_sentences=False):
    values = [row.get(name) or "" for row in rows for name in ("question", "context", "reference", "response")]
    stdin = "".join(("\n\n".join(value) if isinstance(value, list) else value) + "\0" for value in values)
    results = []
    for line in run_program_successfully(*get_java_command(), packed_file, stdin=stdin.encode()).splitlines():
        if line.startswith("unsupported: "):
            if marks_sentences:  # the example lists them for every judge that can
                results[-1]["unsupported_sentences"].append(line.removeprefix("unsupported: "))
            continue
        scores = {name: json.loads(value) for name, value in re.findall(r"(\w+)=([^,}]+)", line)}
        results.append(scores | ({"unsupported_sentences": []} if marks_sentences else {}))
    return results
