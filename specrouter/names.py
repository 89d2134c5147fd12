"""Names that mean the same in every pool."""

NGRAM = "ngram"
PREDICTION = "prediction"
LOOKUPS = (NGRAM, PREDICTION)  # Drafters that copy text. They have no weights and cannot verify.

Chain = tuple[str, ...]  # Cheapest first, the target last.
