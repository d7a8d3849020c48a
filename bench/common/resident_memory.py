"""The current process's resident set size (RSS). Linux only."""

import pathlib
import re


def get_rss_bytes():
    return _read_status_bytes("VmRSS")


def get_peak_rss_bytes():
    return _read_status_bytes("VmHWM")


def reset_peak_rss():
    pathlib.Path("/proc/self/clear_refs").write_text("5")


def _read_status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text())[1]) << 10
