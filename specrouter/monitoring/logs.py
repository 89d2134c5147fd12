"""Log lines as text or as JSON. A record's `fields` become key=value pairs, or keys."""

import json
import logging
from datetime import UTC, datetime

from specrouter.errors import SetupError


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = (
            f"{key}={json.dumps(value)}" for key, value in getattr(record, "fields", {}).items()
        )
        return " ".join([super().format(record), *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logs(form: str = "text", steps: bool = False) -> None:
    if form not in ("text", "json"):
        raise SetupError(f"--log-format is {form!r}; use text or json")
    handler, log = logging.StreamHandler(), logging.getLogger("specrouter")
    handler.setFormatter(_Json() if form == "json" else _Text())
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    logging.getLogger("specrouter.steps").setLevel(logging.DEBUG if steps else logging.INFO)
