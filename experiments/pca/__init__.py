"""The sparse PCA paper's studies, and ours."""
