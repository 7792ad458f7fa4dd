"""Logging to standard error, as text or as JSON lines.

A record gets structured fields through `extra={"fields": {...}}`.
"""

import json
import logging
import time

from data_plane.runtime.log_stream import LogStream
from data_plane.runtime.terminal import printable
from tokenplane.config.settings import LogSettings


def set_up_logging(settings: LogSettings, process_name: str, stream: LogStream) -> None:
    """`process_name` identifies a child process, which shares its parent's standard error."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(
        (JsonFormatter if settings.log_format == "json" else TextFormatter)(process_name)
    )
    logging.basicConfig(handlers=[handler], force=True)
    set_log_level(settings)
    logging.captureWarnings(True)
    # Every request is logged, so skip collecting the record attributes that neither format uses.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def set_log_level(settings: LogSettings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Keep libraries at warning level, because their debug output contains headers and bodies.
    logging.getLogger().setLevel(max(level, logging.WARNING))
    logging.getLogger("tokenplane").setLevel(level)


class _Formatter(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def _time(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        return f"{second}.{int(record.msecs):03d}Z"


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self._time(record), record.levelname]
        if self._process_name:
            words.append(f"[{self._process_name}]")
        words.append(record.getMessage())
        words += [f"{key}={value}" for key, value in getattr(record, "fields", {}).items()]
        line = printable(" ".join(words))
        if not record.exc_info:
            return line
        return "\n  ".join(
            [line, *map(printable, self.formatException(record.exc_info).split("\n"))]
        )


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": self._time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if self._process_name:
            entry["process"] = self._process_name
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)
