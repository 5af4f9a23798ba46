import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_rt.runtime.responses import END_OF_TURN_MARKERS, REASONING_TAGS, RESPONSE_PATTERNS, clean_response


@given(
    answer=st.text("ab <>/\n.").map(lambda text: f"A{text}."),
    tags=st.sampled_from(list(REASONING_TAGS.items())),
    markers=st.lists(st.sampled_from([*END_OF_TURN_MARKERS, "\n<|im_end|>\n"]), max_size=3),
)
def test_clean_response_with_reasoning_and_markers_equals_the_answer(answer, tags, markers):
    assert clean_response(f"\n{tags[0]}\nHmm.\n{tags[1]}\n\n{answer}{''.join(markers)}") == answer


@pytest.mark.parametrize("text", ["Hmm.\n</think>\n\nYes.", "Hmm.</think>Yes.", "so yes </think>\nYes."])
def test_clean_response_with_only_closing_tag_removes_the_reasoning(text):
    assert clean_response(text) == "Yes."


@pytest.mark.parametrize(
    "text",
    [
        "Split at the </think> tag.",
        "Split at `</think>`.",
        "Models write <think>\nthis\n</think>\nfirst.",
        "The <|im_end|> token ends a turn.",
        "  Spaces stay. \n",
    ],
)
def test_clean_response_with_mentioned_tags_is_unchanged(text):
    assert clean_response(text) == text


@pytest.mark.parametrize("keep_reasoning", [False, True])
@pytest.mark.parametrize(
    "text", ["<think>\nPerhaps", "<think>Hmm.</think>\n", "<|im_end|>", "\u200b\u00a0\n", "\0\x01\u00ad\u200e\ufffd"]
)
def test_clean_response_without_an_answer_is_empty(text, keep_reasoning):
    assert clean_response(text, keep_reasoning=keep_reasoning) == ""


def test_clean_response_with_keep_reasoning_removes_only_the_marker():
    assert clean_response("<think>Hmm.</think> Yes.</s>", keep_reasoning=True) == "<think>Hmm.</think> Yes."


@given(st.lists(st.sampled_from(["<think>", "</think>", "[THINK]", "[/THINK]", "</s>", "a", " ", "\n", "`", "\u200b"])))
def test_response_patterns_applied_in_order_equal_clean_response(pieces):
    text = expected = "".join(pieces)
    for pattern in RESPONSE_PATTERNS:
        expected = re.sub(pattern, "", expected)
    assert clean_response(text) == expected
