def mismatch(got, expected):
    return "" if (got - expected).abs().max() < 1e-5 else "the values differ"
