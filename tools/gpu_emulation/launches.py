"""Parses the Python wrapper that Inductor generates."""

import re


def parse_launches(source: str) -> list[str]:
    """Returns the kernels and ops that a graph's generated wrapper calls, in order, for a GPU or a CPU."""
    body = source[source.index("def call(") :].partition("\nrunner =")[0]
    code = re.sub(r"#.*", "", body)
    return re.findall(r"\b(triton_\w+(?=\.run\()|cpp_\w+(?=\()|extern_kernels\.\w+|torch\.ops\.[\w.]+(?=\())", code)
