"""What each estimator stores of its fit, in plain values, and the way back without fitting again."""
