"""The segmentation of runtime/segmentation.py as ONNX nodes, so that a host has only to tokenize."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from probe_rt.runtime.segmentation import (
    HASH_MODULUS,
    MIN_CONTENT_TOKEN_ID,
    MIN_RELATED_MATCHES,
    OVERLAP_DIVISOR,
    PAIR_KEY_BASE,
    PASSAGE_END,
    QUESTION_DIVISOR,
    RELATED_DIVISOR,
    RESPONSE_DIVISOR,
)
from probe_rt.runtime.tokenization import PromptEncoder

from .builder import BOOL, FLOAT, INT64, Graph, Value
from .ngrams import END, build_matches

K = TypeVar("K")


class SegmentNodes(NamedTuple):
    question: Value
    context: Value
    response: Value


@dataclass(frozen=True)
class SegmentedRowNodes:
    fields: SegmentNodes  # the whole row
    segment_count: Value
    window_count: Value | int  # how many consecutive segments hold the same chunk of the response
    build_segment: Callable[[Graph, Value], SegmentNodes]  # (the Loop's body, the segment's index) -> the segment


def build_segmented_row(graph: Graph, encoder: PromptEncoder, fields: SegmentNodes) -> SegmentedRowNodes:
    if encoder.segmentation == "passages":
        context, related_length = _build_sorted_passages(graph, fields)
        return _build_window_split(graph, fields._replace(context=context), related_length, encoder.token_budget)
    return _build_even_split(graph, fields, encoder.token_budget)


def build_ceil_division(graph: Graph, dividend: Value, divisor: Value | int) -> Value:
    return graph.Div(graph.Sub(graph.Add(dividend, divisor), 1), divisor)


def build_chunk_start(graph: Graph, ids: Value, index: Value, chunk_count: Value) -> Value:
    return graph.Div(graph.Mul(graph.Size(ids), index), chunk_count)


def _build_chunk(graph: Graph, ids: Value, index: Value, chunk_count: Value) -> Value:
    start, end = (build_chunk_start(graph, ids, bound, chunk_count) for bound in (index, graph.Add(index, 1)))
    return graph.Slice(ids, graph.make_shape(start), graph.make_shape(end))


def _build_even_split(graph: Graph, fields: SegmentNodes, token_budget: int) -> SegmentedRowNodes:
    remaining_tokens = graph.constant(token_budget)
    is_repeated = []
    split_lengths = []
    for ids in fields:
        length = graph.Size(ids)
        is_repeated.append(graph.Greater(graph.Sub(remaining_tokens, length), token_budget // 4))
        remaining_tokens = graph.Sub(remaining_tokens, graph.Where(is_repeated[-1], length, 0))
        split_lengths.append(graph.Where(is_repeated[-1], 0, length))
    # The segment count is the lowest at which the longest chunks of the split fields fit together.
    candidates = graph.Range(1, graph.Add(graph.Max(*split_lengths), 1), 1)
    question, context, response = (build_ceil_division(graph, length, candidates) for length in split_lengths)
    is_too_few = graph.Greater(graph.Add(graph.Add(question, context), response), remaining_tokens)
    segment_count = graph.Add(graph.ReduceSum(graph.Cast(is_too_few, to=INT64), keepdims=0), 1)

    def build_segment(body: Graph, index: Value) -> SegmentNodes:
        return SegmentNodes._make(
            _build_chunk(body, ids, body.Where(repeated, 0, index), body.Where(repeated, 1, segment_count))
            for ids, repeated in zip(fields, is_repeated, strict=True)
        )

    return SegmentedRowNodes(fields, segment_count, 1, build_segment)


def _build_window_split(
    graph: Graph, fields: SegmentNodes, related_length: Value, token_budget: int
) -> SegmentedRowNodes:
    window_size = graph.constant(token_budget)
    chunk_counts = []
    for ids, divisor in ((fields.question, QUESTION_DIVISOR), (fields.response, RESPONSE_DIVISOR)):
        chunk_counts.append(graph.Max(build_ceil_division(graph, graph.Size(ids), token_budget // divisor), 1))
        window_size = graph.Sub(window_size, build_ceil_division(graph, graph.Size(ids), chunk_counts[-1]))
    question_count, response_count = chunk_counts
    overlap = token_budget // OVERLAP_DIVISOR
    stride = graph.Sub(window_size, overlap)
    context_length = graph.Size(fields.context)
    related_count, other_count = (
        graph.Max(build_ceil_division(graph, graph.Sub(length, overlap), stride), graph.Min(length, 1))
        for length in (related_length, graph.Sub(context_length, related_length))
    )
    context_window_count = graph.Add(related_count, other_count)
    window_count = graph.Max(question_count, context_window_count)

    def build_segment(body: Graph, index: Value) -> SegmentNodes:
        window_index = body.Mod(index, window_count)
        is_related = body.Less(window_index, related_count)
        other_start = body.Add(body.Mul(body.Sub(window_index, related_count), stride), related_length)
        start = body.Where(is_related, body.Mul(window_index, stride), other_start)
        other_end = body.Where(body.Less(window_index, context_window_count), context_length, 0)
        end = body.Min(body.Add(start, window_size), body.Where(is_related, related_length, other_end))
        return SegmentNodes(
            _build_chunk(body, fields.question, body.Mod(window_index, question_count), question_count),
            body.Slice(fields.context, body.make_shape(start), body.make_shape(end)),
            _build_chunk(body, fields.response, body.Div(index, window_count), response_count),
        )

    return SegmentedRowNodes(fields, graph.Mul(response_count, window_count), window_count, build_segment)


def _build_sorted_passages(graph: Graph, fields: SegmentNodes) -> tuple[Value, Value]:
    ids = graph.Concat([PASSAGE_END], fields.context, axis=0)
    is_marker = graph.Equal(ids, PASSAGE_END)
    passage_indices = graph.Sub(graph.CumSum(graph.Cast(is_marker, to=INT64), 0), 1)
    positions = graph.Range(0, graph.Size(ids), 1)
    offsets = graph.Sub(positions, graph.Gather(graph.Compress(positions, is_marker), passage_indices))
    matches = build_matches(graph, ids, graph.Concat(fields.question, fields.response, axis=0))
    is_match = graph.And(graph.Cast(matches, to=BOOL), graph.GreaterOrEqual(ids, MIN_CONTENT_TOKEN_ID))
    # The sentinel keeps the input of Unique from being empty, and is sorted first.
    match_keys = graph.Compress(graph.Add(graph.Mul(passage_indices, PAIR_KEY_BASE), ids), is_match)
    match_keys = graph.Slice(graph.Unique(graph.Concat([-1], match_keys, axis=0)), [1], [END])

    def sum_by_passage(indices: Value, values: Value) -> Value:
        """Return, for each token, the sum of the `values` whose index is that of its passage."""
        sums = graph.ScatterElements(graph.Mul(ids, 0), indices, values, reduction="add")
        return graph.Gather(sums, passage_indices)

    match_counts = sum_by_passage(graph.Div(match_keys, PAIR_KEY_BASE), graph.Expand(1, graph.Shape(match_keys)))
    max_count = graph.ReduceMax(match_counts, keepdims=0)
    min_related_count = graph.Min(
        max_count, graph.Max(build_ceil_division(graph, max_count, RELATED_DIVISOR), MIN_RELATED_MATCHES)
    )
    is_related = graph.And(graph.GreaterOrEqual(match_counts, min_related_count), graph.Not(is_marker))
    hashes = graph.Mod(sum_by_passage(passage_indices, graph.Mul(ids, offsets)), HASH_MODULUS)
    sort_keys = graph.Sub(hashes, graph.Mul(match_counts, HASH_MODULUS))
    _, order = graph.node("TopK", sort_keys, graph.Shape(ids), largest=0, outputs=2)
    context = graph.Compress(graph.Gather(ids, order), graph.Not(graph.Gather(is_marker, order)))
    return context, graph.ReduceSum(graph.Cast(is_related, to=INT64), keepdims=0)


def build_segment_loop(
    graph: Graph,
    encoder: PromptEncoder,
    row: SegmentedRowNodes,
    build_values: Callable[[Graph, Value, Value], Mapping[K, Value]],
) -> tuple[dict[K, Value], Value]:
    """Return each of `build_values`' results for every segment as [segments, width], and the responses' starts.

    `build_values` takes the Loop's body, input_ids [1, tokens] and response_spans [1, 2], and returns values of shape
    [1, width]. The Loop runs one segment at a time, so memory does not grow with the text.
    """
    body = graph.subgraph()
    index = body.input(body.make_unique_name("index"), INT64, [])
    condition = body.input(body.make_unique_name("condition"), BOOL, [])
    body.output(body.make_unique_name("condition"), condition, BOOL, [])
    question, context, response = row.build_segment(body, index)
    user_prefix, separator, assistant_prefix, suffix = (
        body.constant(np.array(ids, np.int64))
        for ids in (encoder.user_prefix, encoder.separator, encoder.assistant_prefix, encoder.suffix)
    )
    if encoder.segmentation == "even":  # the separator stands only between a question and a context
        separator_length = body.Mul(body.Min(body.Size(question), body.Size(context), 1), len(encoder.separator))
        separator = body.Slice(separator, [0], body.make_shape(separator_length))
    prompt = body.Concat(user_prefix, question, separator, context, assistant_prefix, axis=0)
    ids = body.Concat(prompt, response, suffix, axis=0)
    response_span = body.make_shape(body.Size(prompt), body.Size(ids))
    values = build_values(body, body.Unsqueeze(ids, [0]), body.Unsqueeze(response_span, [0]))
    for value in values.values():
        body.output(body.make_unique_name("value"), body.Reshape(value, [-1]), FLOAT, [body.make_unique_name("width")])
    body.output(body.make_unique_name("response_start"), body.Size(prompt), INT64, [])
    *outputs, response_starts = graph.node(
        "Loop", row.segment_count, np.True_, outputs=len(values) + 1, body=body.graph
    )
    return dict(zip(values, outputs, strict=True)), response_starts
