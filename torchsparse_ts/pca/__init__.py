"""Sparse principal components of a time series: the penalised estimator and its automatic tuning."""

from torchsparse_ts.pca.descent import SparsePCASolution
from torchsparse_ts.pca.penalised import sparse_pca

__all__ = ["SparsePCASolution", "sparse_pca"]
