"""The table of feature kinds, computed by the kernels. export/onnx/features.py builds the same as ONNX nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, Protocol

import msgspec
import numpy as np

from probe_rt.kernels.arrays import Float32Array, Int64Array

from .segmentation import PAIR_KEY_BASE, SegmentedRow

SUPPORT_WINDOW_SIZES = (1, 4, 16)  # tokens
CLAIM_RADIUS = 4  # the tokens on each side of a token that choose its window of the context

FeatureSource = Literal["hidden_states", "attentions", "logits", "token_ids"]
Reducer = Callable[[Sequence[Float32Array], SegmentedRow], Float32Array]
# Which response tokens a feature's value comes from, for `explain`. None if it cannot be attributed to tokens.
Attribution = Literal["mean", "min", "max", "last"] | None


class ModelDimensions(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def num_heads(self) -> int: ...


class LayerOutputs:
    """One layer's outputs for one sequence. Each kernel runs at most once, for all the features that need it."""

    hidden_states: Float32Array  # [packed tokens, hidden_size]
    attention_entropy: Float32Array  # [num_heads]
    logits: Float32Array  # [packed tokens, num_labels], from the checkpoint's own head

    def __init__(self, token_indices: Int64Array, response_start: int) -> None:
        self.token_indices = token_indices  # the sequence's rows of the packed outputs
        self.response_start = response_start

    def _pool_tokens(self, token_indices: Int64Array) -> Float32Array:
        from probe_rt.kernels.pooling import pool_states

        pooled = np.empty((4, self.hidden_states.shape[1]), np.float32)
        pool_states(self.hidden_states, token_indices, *pooled)
        return pooled

    @cached_property
    def pooled_response(self) -> dict[str, Float32Array]:
        pooled = self._pool_tokens(self.token_indices[self.response_start :])
        return dict(zip(("mean", "min", "max", "last"), pooled, strict=True))

    @property
    def first_state(self) -> Float32Array:
        return np.array(self.hidden_states[self.token_indices[0]])  # a copy, which lets the run's outputs be freed

    @property
    def sequence_logits(self) -> Float32Array:
        return self.logits[self.token_indices]

    @property
    def question_mean(self) -> Float32Array:
        # The first token is an attention sink, whose massive activations carry nothing of the text.
        return np.asarray(self._pool_tokens(self.token_indices[1 : self.response_start])[0])

    @cached_property
    def mean_statistics(self) -> dict[str, Float32Array]:
        from probe_rt.kernels.pooling import compute_statistics

        values = np.array(compute_statistics(self.pooled_response["mean"]), np.float32)
        return dict(zip(("norm", "variance", "softmax_entropy"), values[:, None], strict=True))

    @cached_property
    def entropy_statistics(self) -> dict[str, Float32Array]:
        from probe_rt.kernels.entropy import compute_mean_and_std

        values = np.array(compute_mean_and_std(self.attention_entropy), np.float32)
        return dict(zip(("mean", "std"), values[:, None], strict=True))


def merge_token_support(segment_logits: Sequence[Float32Array], row: SegmentedRow) -> Float32Array:
    """Return each response token's logit from the window of the context that best supports the tokens around it.

    A window that merely contains one of a claim's words therefore does not support it. The softmax is nearly one-hot,
    and keeps the result continuous where two windows are tied.
    """
    response_logits = [
        logits[sequence.response_start :][: len(segment.response)]
        for logits, segment, sequence in zip(segment_logits, row.segments, row.sequences, strict=True)
    ]
    starts = range(0, len(response_logits), row.window_count)
    logits = np.hstack([np.stack(response_logits[start : start + row.window_count]) for start in starts])
    if row.window_count == 1:
        return logits.ravel()
    padded = np.pad(logits, ((0, 0), (CLAIM_RADIUS, CLAIM_RADIUS)))
    claim_logits = sum(padded[:, offset:][:, : logits.shape[1]] for offset in range(2 * CLAIM_RADIUS + 1))
    weights = np.exp(claim_logits - np.max(claim_logits, axis=0))
    return np.asarray(np.average(logits, axis=0, weights=weights), np.float32)


def _summarize_support(segment_logits: Sequence[Float32Array], row: SegmentedRow) -> Float32Array:
    from probe_rt.kernels.pooling import compute_min_moving_average

    logits = merge_token_support(segment_logits, row)
    window_sizes = (len(logits), *SUPPORT_WINDOW_SIZES)  # the first gives the mean
    return np.array([compute_min_moving_average(logits, size) for size in window_sizes], np.float32)


def _compute_bigram_keys(ids: Int64Array) -> Int64Array:
    return ids[:-1] * PAIR_KEY_BASE + ids[1:]


def _compute_overlap(_: Sequence[Float32Array], row: SegmentedRow) -> Float32Array:
    from probe_rt.kernels.overlap import compute_overlap

    response = np.array(row.fields.response, np.int64)
    context = np.array(row.fields.context, np.int64)
    values = np.empty(7, np.float32)
    compute_overlap(response, context, values[:3])
    compute_overlap(_compute_bigram_keys(response), _compute_bigram_keys(context), values[3:6])
    values[6] = np.log1p(len(response))
    return values


def _make_reducer(function: Callable[..., Float32Array]) -> Reducer:
    """Segments are about equally long, so their mean weighs every part of the text alike."""
    return lambda values, _: values[0] if len(values) == 1 else function(values, axis=0)


_reduce_mean = _make_reducer(np.mean)


@dataclass(frozen=True)
class FeatureSpec:
    """Everything that the runtime knows about a feature kind. No field has a default, so none can be forgotten."""

    source: FeatureSource
    width: Literal["hidden_size", "num_heads", "num_labels"] | int
    compute: Callable[[LayerOutputs], Float32Array] | None  # the value for one segment; None if it needs no backbone
    reduce: Reducer  # the value for the row, from the values for its segments
    attribution: Attribution


def _make_pooling_spec(pooling: Literal["mean", "min", "max", "last"], reduce: Reducer) -> FeatureSpec:
    return FeatureSpec("hidden_states", "hidden_size", lambda layer: layer.pooled_response[pooling], reduce, pooling)


def _make_state_statistic_spec(statistic: str) -> FeatureSpec:
    return FeatureSpec("hidden_states", 1, lambda layer: layer.mean_statistics[statistic], _reduce_mean, None)


def _make_entropy_statistic_spec(statistic: str) -> FeatureSpec:
    return FeatureSpec("attentions", 1, lambda layer: layer.entropy_statistics[statistic], _reduce_mean, None)


FEATURE_SPECS = {
    "mean": _make_pooling_spec("mean", _reduce_mean),
    "min": _make_pooling_spec("min", _make_reducer(np.min)),
    "max": _make_pooling_spec("max", _make_reducer(np.max)),
    "last": _make_pooling_spec("last", _reduce_mean),
    "first": FeatureSpec("hidden_states", "hidden_size", lambda layer: layer.first_state, _reduce_mean, None),
    "question_mean": FeatureSpec("hidden_states", "hidden_size", lambda layer: layer.question_mean, _reduce_mean, None),
    "norm": _make_state_statistic_spec("norm"),
    "variance": _make_state_statistic_spec("variance"),
    "softmax_entropy": _make_state_statistic_spec("softmax_entropy"),
    "attention_entropy": FeatureSpec(
        "attentions", "num_heads", lambda layer: layer.attention_entropy, _reduce_mean, None
    ),
    "attention_entropy_mean": _make_entropy_statistic_spec("mean"),
    "attention_entropy_std": _make_entropy_statistic_spec("std"),
    "logits": FeatureSpec("logits", "num_labels", lambda layer: layer.sequence_logits[0], _reduce_mean, None),
    "support": FeatureSpec("logits", 4, lambda layer: layer.sequence_logits[:, -1], _summarize_support, None),
    "overlap": FeatureSpec("token_ids", 7, None, _compute_overlap, None),
}
# The kinds that every backbone supports.
FEATURE_KINDS = tuple(kind for kind, spec in FEATURE_SPECS.items() if spec.source in ("hidden_states", "attentions"))


class Feature(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    layer: int  # counted from 1

    def __post_init__(self) -> None:
        if self.kind not in FEATURE_SPECS:
            raise ValueError(f"unknown feature kind {self.kind!r}")

    @property
    def spec(self) -> FeatureSpec:
        return FEATURE_SPECS[self.kind]

    @property
    def output_name(self) -> str:
        """The name of its output in the CUDA graph."""
        return f"{self.kind}.{self.layer}"

    @property
    def reads_attention(self) -> bool:
        return self.spec.source == "attentions"

    def get_width(self, dimensions: ModelDimensions) -> int:
        width = self.spec.width
        return width if isinstance(width, int) else int(getattr(dimensions, width))


SegmentFeatures = dict[Feature, Float32Array]


def list_layers(features: Sequence[Feature], source: FeatureSource) -> list[int]:
    """Return the layers whose `source` output these features read."""
    return sorted({feature.layer for feature in features if feature.spec.source == source})


@dataclass(frozen=True)
class FeatureLayout:
    """The columns that each feature occupies in a feature vector."""

    features: tuple[Feature, ...]
    widths: tuple[int, ...]

    @classmethod
    def from_dimensions(cls, features: Sequence[Feature], dimensions: ModelDimensions) -> "FeatureLayout":
        return cls(tuple(features), tuple(feature.get_width(dimensions) for feature in features))

    @cached_property
    def slices(self) -> dict[Feature, slice]:
        entries = zip(self.features, accumulate(self.widths), self.widths, strict=True)
        return {feature: slice(end - width, end) for feature, end, width in entries}

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def depth(self) -> int:
        return max(feature.layer for feature in self.features)

    def get_columns(self, features: Sequence[Feature]) -> Int64Array:
        """Return the column indices of these features, in the order given."""
        columns = np.arange(self.width)
        return np.concatenate([columns[:0], *(columns[self.slices[feature]] for feature in features)])

    def find_columns(self, predicate: Callable[[Feature], bool]) -> Int64Array:
        return self.get_columns([feature for feature in self.features if predicate(feature)])

    def select(self, features: Sequence[Feature]) -> "FeatureLayout":
        """Return the layout of a vector that holds only these features, in this layout's order."""
        widths = {
            feature: width for feature, width in zip(self.features, self.widths, strict=True) if feature in features
        }
        return FeatureLayout(tuple(widths), tuple(widths.values()))


def reduce_segments(
    features: Sequence[Feature], segments: Sequence[SegmentFeatures], row: SegmentedRow
) -> Float32Array:
    """Return a row's feature vector from the values for its segments."""
    return np.concatenate(
        [
            feature.spec.reduce([values[feature] for values in segments if feature in values], row)
            for feature in features
        ]
    )
