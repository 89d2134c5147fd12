"""Names that mean the same in every pool."""

NGRAM = "ngram"
PREDICTION = "prediction"
RESERVED = (NGRAM, PREDICTION)  # No model may take these.

Chain = tuple[str, ...]  # Cheapest first, the target last.
