"""The benchmark's output file, which has one JSON record per line."""

import json
import pathlib
import threading
import time


class ResultLog:
    """Writes each record immediately, so that an interrupted run keeps its earlier results."""

    def __init__(self, path):
        self.records = []
        self._path, self._lock, self._start_time = pathlib.Path(path), threading.Lock(), time.monotonic()
        self._path.write_text("")

    def write_record(self, **fields):
        record = {"elapsed_s": round(time.monotonic() - self._start_time, 1), **fields}
        with self._lock, self._path.open("a") as file:
            self.records.append(record)
            file.write(json.dumps(record) + "\n")
            print(format_record(record), flush=True)


def format_record(record):
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in record.items()
    )


def select_records(records, **fields):
    """Returns the records that have the given field values and are not failures."""
    return [record for record in records if fields.items() <= record.items() and "failure" not in record]
