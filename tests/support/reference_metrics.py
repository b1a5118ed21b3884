"""ir_measures, as the reference for ranking metrics."""

import ir_measures


def reference_measure(name):
    """Its own `parse_measure` needs `ast.Num`, which Python 3.14 has dropped."""
    family, _, depth = name.partition("@")
    measure = getattr(ir_measures, family)
    return measure @ int(depth) if depth else measure
