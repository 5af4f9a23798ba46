"""The n-gram matching of kernels/overlap.py as ONNX nodes, on one-dimensional int64 values."""

from probe_rt.runtime.segmentation import PAIR_KEY_BASE

from .builder import INT64, Graph, Value

END = 2**62  # a Slice bound past the end of any tensor


def build_bigram_keys(graph: Graph, ids: Value) -> Value:
    return graph.Add(graph.Mul(graph.Slice(ids, [0], [-1]), PAIR_KEY_BASE), graph.Slice(ids, [1], [END]))


def build_matches(graph: Graph, keys: Value, candidates: Value) -> Value:
    """Return 1 for each of `keys` that occurs in `candidates`, and 0 for the others."""
    # The sentinel keeps the input of Unique from being empty.
    all_keys = graph.Concat([-END], candidates, keys, axis=0)
    _, first_indices, inverse_indices = graph.node("Unique", all_keys, outputs=3)
    candidate_end = graph.Add(graph.Shape(candidates), 1)
    first_occurrences = graph.Gather(first_indices, graph.Slice(inverse_indices, candidate_end, [END]))
    return graph.Cast(graph.Less(first_occurrences, candidate_end), to=INT64)
