"""Records the device work of a function once, and replays it without running the function."""
