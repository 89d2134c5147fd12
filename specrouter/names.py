"""Names that mean the same in every pool."""

NGRAM = "ngram"
PREDICTION = "prediction"
ARCHIVE = "archive"  # A model may take this name, and its pool then has no such lookup.
RESERVED = (NGRAM, PREDICTION)  # No model may take these.

Chain = tuple[str, ...]  # Cheapest first, the target last.
