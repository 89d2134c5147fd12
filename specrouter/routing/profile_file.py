"""A profile as versioned JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from specrouter.errors import SetupError
from specrouter.files import read_text, write_text
from specrouter.routing.agreement import CONFIDENCES, TEMPERATURES, Agreement, Average
from specrouter.routing.latency import ROWS, Latency
from specrouter.routing.profile import Profile

VERSION = 1
_ALWAYS_STORED = (1, 2, 4, 6, 8, 12, 16, 32, 128, 512)  # Other rows are interpolated if absent.


@dataclass(frozen=True)
class Subject:
    """What a profile is a measurement of."""

    fingerprints: Mapping[str, str]  # By model, cheapest first.
    rule: str
    machine: str  # Latencies hold only here. Agreement holds anywhere.


def write_profile(path: Path, profile: Profile, subject: Subject) -> None:
    def rounded(value: Any) -> Any:
        return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))

    models = [
        {
            "name": name,
            "fingerprint": subject.fingerprints[name],
            "ms_by_rows": {rows: float(profile.pass_ms(name, rows)) for rows in ROWS},
            "ms_per_context": profile.slowdown * latency.per_context,
            "ms_per_score": profile.slowdown * latency.per_score,
            "ms_per_draft": profile.beginning_ms(name),
        }
        for name, latency in profile.latencies.items()
    ]
    pairs = [
        {"drafter": drafter, "verifier": verifier, "temperature": band, **asdict(agreement)}
        for (drafter, verifier, band), agreement in sorted(profile.pairs.items())
    ]
    head = {"version": VERSION, "rule": subject.rule, "machine": subject.machine}
    fields = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, entries in (("models", models), ("pairs", pairs)):  # One entry to a line.
        lines = ",\n".join(f"    {json.dumps(rounded(entry))}" for entry in entries)
        fields.append(f'  "{key}": [\n{lines}\n  ]')
    write_text(path, "{\n" + ",\n".join(fields) + "\n}\n")


def read_profile(path: Path, subject: Subject) -> Profile:
    """The stored profile, with no latencies if it comes from another machine."""
    try:
        document = json.loads(read_text(path))
        if document["version"] != VERSION:
            raise SetupError(f"{path} has format version {document['version']!r}, not {VERSION}")
        models = {model["name"]: model for model in document["models"]}
        for name, fingerprint in subject.fingerprints.items():
            if name not in models or models[name]["fingerprint"] != fingerprint:
                raise SetupError(f"{path} is stale: it was not measured on this {name}")
        if document["rule"] != subject.rule:
            raise SetupError(f"{path} is stale: it was measured under another acceptance rule")
        latencies = {name: _latency(models[name]) for name in subject.fingerprints}
        pairs = dict(map(_pair, document["pairs"]))
        return Profile(latencies if document["machine"] == subject.machine else {}, pairs)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SetupError(f"{path} is corrupt: {cause}") from error


def _latency(entry: Any) -> Latency:
    stored = {rows: entry["ms_by_rows"][str(rows)] for rows in _ALWAYS_STORED}
    stored |= {rows: ms for rows in ROWS if (ms := entry["ms_by_rows"].get(str(rows))) is not None}
    times = [_number(stored[rows], 1e-6, 1e9) for rows in sorted(stored)]
    by_rows = np.interp(ROWS, sorted(stored), times).tolist()
    per_context, per_score = (
        _number(entry[key], 0, 1e9) for key in ("ms_per_context", "ms_per_score")
    )
    return Latency(by_rows, per_context, per_score, _number(entry.get("ms_per_draft", 0), 0, 1e9))


def _pair(entry: Any) -> tuple[tuple[str, str, float], Agreement]:
    def average(stored: Any, most: float = 1) -> Average:
        return Average(_number(stored["value"], 0, most), _number(stored["weight"], 0, 1e9))

    bins = [average(stored) for stored in entry["by_confidence"]]
    if entry["temperature"] not in TEMPERATURES or len(bins) != len(CONFIDENCES) + 1:
        raise ValueError("a pair has an unknown temperature or the wrong number of bins")
    return (str(entry["drafter"]), str(entry["verifier"]), entry["temperature"]), Agreement(
        average(entry["acceptance"]),
        average(entry["offers"]),
        bins,
        average(entry["total_variation"]),
        average(entry["kl"], math.inf),
    )


def _number(value: Any, least: float, most: float) -> float:
    if not (math.isfinite(value) and least <= value <= most):
        raise ValueError(f"{value} is not between {least} and {most}")
    return float(value)
