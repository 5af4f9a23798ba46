"""Split a row that exceeds the token budget into segments. export/onnx/segments.py builds the same as ONNX nodes."""

import math
from typing import Literal, NamedTuple

import numpy as np

from probe_rt.kernels.arrays import Int64Array

# "even" cuts the long fields into equal chunks. "passages" reads every chunk of the response beside every window of
# the context, for a judge that asks whether any passage supports a claim.
Segmentation = Literal["even", "passages"]

PASSAGE_END = -1  # follows each passage in the context's token ids, under "passages"
PAIR_KEY_BASE = 1 << 24  # larger than any vocabulary, so that first * base + token id identifies a pair
HASH_MODULUS = 1 << 32
# The token budget is divided by these to give the longest chunk of each field, and the overlap of two windows.
RESPONSE_DIVISOR = 2
QUESTION_DIVISOR = 4
OVERLAP_DIVISOR = 8
# A vocabulary lists its tokens by frequency, so the lower ids are punctuation and function words.
MIN_CONTENT_TOKEN_ID = 500
# A related passage matches this many content tokens, and the best passage's count over RELATED_DIVISOR.
MIN_RELATED_MATCHES = 2
RELATED_DIVISOR = 3


class Segment(NamedTuple):
    """The token ids of a row or of one of its sequences, without the template."""

    question: list[int]
    context: list[int]
    response: list[int]


class TokenSequence(NamedTuple):
    ids: Int64Array
    response_start: int  # the response runs from here to the end, the template's suffix included


class SegmentedRow(NamedTuple):
    fields: Segment  # the whole row
    segments: list[Segment]
    sequences: list[TokenSequence]  # each segment in the template
    window_count: int  # how many consecutive segments hold the same chunk of the response, under "passages"


def split_evenly(row: Segment, token_budget: int) -> list[Segment]:
    """Return segments of at most `token_budget` tokens that together hold every token.

    A field is either repeated in every segment or split into one equal chunk for each. Fields are repeated, the
    question first and the response last, while they leave over a quarter of the budget, so time is linear in length.
    """
    if sum(map(len, row)) <= token_budget:
        return [row]
    is_repeated = []
    remaining_tokens = token_budget
    for field_ids in row:
        is_repeated.append(remaining_tokens - len(field_ids) > token_budget // 4)
        if is_repeated[-1]:
            remaining_tokens -= len(field_ids)
    split_lengths = [len(field_ids) for field_ids, repeated in zip(row, is_repeated, strict=True) if not repeated]
    segment_count = math.ceil(sum(split_lengths) / remaining_tokens)
    while sum(math.ceil(length / segment_count) for length in split_lengths) > remaining_tokens:
        segment_count += 1
    chunks = [
        [field_ids] * segment_count if repeated else _split_into_chunks(field_ids, segment_count)
        for field_ids, repeated in zip(row, is_repeated, strict=True)
    ]
    return [Segment(*fields) for fields in zip(*chunks, strict=True)]


def split_into_windows(row: Segment, related_length: int, token_budget: int) -> list[list[Segment]]:
    """Return, for each chunk of the response, a segment with each overlapping window of the context.

    The first `related_length` tokens of the context share no window with the rest. The chunks of a long question
    alternate among the windows.
    """
    questions, responses = (
        _split_into_chunks(ids, max(1, math.ceil(len(ids) / (token_budget // divisor))))
        for ids, divisor in ((row.question, QUESTION_DIVISOR), (row.response, RESPONSE_DIVISOR))
    )
    window_size = token_budget - max(map(len, questions)) - max(map(len, responses))
    overlap = token_budget // OVERLAP_DIVISOR
    windows = [
        ids[start : start + window_size]
        for ids in (row.context[:related_length], row.context[related_length:])
        if ids
        for start in range(0, max(1, len(ids) - overlap), window_size - overlap)
    ]
    windows += [[]] * (len(questions) - len(windows))
    return [
        [Segment(questions[index % len(questions)], window, response) for index, window in enumerate(windows)]
        for response in responses
    ]


def sort_passages(row: Segment) -> tuple[Segment, int]:
    """Return the row with its passages sorted and without PASSAGE_END, and the token count of the related passages.

    Passages that have the most distinct content tokens of the question and the response come first, and a hash of the
    content breaks ties. The related ones then fill the same windows in any order, with or without irrelevant passages.
    """
    from probe_rt.kernels.overlap import find_matches

    ids = np.array([PASSAGE_END, *row.context], np.int64)
    is_marker = ids == PASSAGE_END
    passage_indices = np.cumsum(is_marker) - 1
    passage_starts = np.flatnonzero(is_marker)
    is_match = find_matches(ids, np.array(row.question + row.response, np.int64)) & (ids >= MIN_CONTENT_TOKEN_ID)
    match_keys = np.unique((passage_indices * PAIR_KEY_BASE + ids)[is_match])
    match_counts = np.bincount(match_keys // PAIR_KEY_BASE, minlength=len(passage_starts))
    max_count = match_counts.max()
    min_related_count = min(max_count, max(MIN_RELATED_MATCHES, math.ceil(max_count / RELATED_DIVISOR)))
    related_length = np.sum((match_counts >= min_related_count)[passage_indices] & ~is_marker)
    hashes = np.add.reduceat(ids * (np.arange(len(ids)) - passage_starts[passage_indices]), passage_starts)
    sort_keys = hashes % HASH_MODULUS - match_counts * HASH_MODULUS
    sorted_ids = ids[np.argsort(sort_keys[passage_indices], kind="stable")]
    return row._replace(context=sorted_ids[sorted_ids != PASSAGE_END].tolist()), int(related_length)


def _split_into_chunks(ids: list[int], chunk_count: int) -> list[list[int]]:
    """Return consecutive chunks whose lengths differ by at most 1."""
    return [
        ids[len(ids) * index // chunk_count : len(ids) * (index + 1) // chunk_count] for index in range(chunk_count)
    ]
