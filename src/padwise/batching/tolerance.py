"""How far a result may be from the expected one and still count as equal, as a share of its size."""


def tolerance_at(epsilon: float) -> float:
    """Give the tolerance for results that were computed at a precision with this machine epsilon."""
    return max(2e-4, 16 * epsilon)
