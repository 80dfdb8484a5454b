"""Where the pivots take a number for rounding. All assume entries of A, b and the costs near 1."""

MAX_INVERSE = 1e11  # a larger entry of its inverse means that A[T, S] is singular
NEGLIGIBLE = 1e-14  # a smaller coefficient is a degenerate vertex's zero
MIN_VIOLATION = 2e-13
MIN_SHORTFALL = 1e-7  # a smaller violation that no pivot mends does not prove a problem infeasible
MIN_PIVOT = 1e-9  # less would make the basis singular
MIN_SLACK = 1e-12  # keeps every step positive, so ties cannot cycle and go to the largest pivot
MIN_RATE = 1e-25  # a price that nears its bound more slowly has none
TINY_SPEED = 1e-20  # a violation that t does not close comes first
