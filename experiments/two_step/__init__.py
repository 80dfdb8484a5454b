"""The two-step paper's studies, and ours."""
