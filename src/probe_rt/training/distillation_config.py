"""The defaults of distillation. Importing this module does not load torch."""

import math

DEFAULT_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT_STUDENT = "cross-encoder/nli-deberta-v3-xsmall"  # the default for rows with a source
DEFAULT_LEARNING_RATE = 1e-4
DEFAULT_LABEL_WEIGHT = 0.5
MAX_BATCH_ROWS = 16
MAX_BATCH_TOKENS = 2048
MIN_EPOCHS = 2
MAX_EPOCHS = 8
MIN_EXAMPLE_COUNT = 2500  # rows times epochs


def choose_epoch_count(row_count: int) -> int:
    """Return more epochs for fewer rows, so that a small dataset still gets enough steps."""
    return min(max(math.ceil(MIN_EXAMPLE_COUNT / row_count), MIN_EPOCHS), MAX_EPOCHS)
