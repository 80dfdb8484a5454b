import pytest
import torch

import torchsparse_ts as ts
from experiments import designs
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import Dense, Reduced, weighted_gram
from torchsparse_ts.linalg.nested import Remainder
from torchsparse_ts.linalg.rows import Rows, take

LAYOUTS = {
    "rows": lambda X: X,
    "columns": lambda X: X.mT.contiguous().mT,
    "windows": lambda X: ts.lagged(X.flatten(-2)[..., : X.shape[-2] + X.shape[-1]], X.shape[-1])[0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(9, 2), (3, 700, 8), (3, 130, 21), (300, 70), (20, 300)])
def test_the_gram_matrix_of_any_columns_in_any_layout(shape, layout, generator):
    X = LAYOUTS[layout](designs.normal(shape, generator))
    n, p = shape[-2:]
    picked = torch.randint(p, (2, 3, 11), generator=generator)
    for weight in (designs.normal((3, n), generator).abs(), X.new_full((1,), 0.5).expand(n)):
        for columns in (None, picked):
            chosen = X if columns is None else take(X, columns.unsqueeze(-2))
            expected = chosen.mT @ (weight.unsqueeze(-1) * chosen)
            torch.testing.assert_close(weighted_gram(Rows((X,)), weight, columns), expected)


@pytest.mark.parametrize("last", [1, 7, 300])
def test_the_gram_matrix_of_rows_that_are_built_in_chunks(last, generator, monkeypatch):
    monkeypatch.setattr(Rows, "chunk_length", 400)
    X = LAYOUTS["columns"](designs.normal((400 + last, 9), generator))
    weight = designs.normal((len(X),), generator).abs()
    rows = Rows((X,), lambda chunk: chunk.contiguous().square())
    expected = X.square().T @ (weight.unsqueeze(-1) * X.square())
    torch.testing.assert_close(weighted_gram(rows, weight), expected)


def test_a_remainder_takes_its_problems_and_leaves_what_they_share(generator):
    shared, own = Dense(designs.normal((5, 5), generator)), designs.normal((5, 5, 2), generator)
    matrix, vectors = Reduced(shared, own, own.mT, own[..., 0]), designs.normal((5, 5), generator)
    rest = Remainder.of(torch.tensor([[False], [True], [False], [False], [True]]))
    part, some = rest.take((matrix, vectors))
    assert part.base is shared
    image = matrix.products(vectors, vectors)[0]
    torch.testing.assert_close(rest.put(0 * image, part.products(some, some)[0])[[1, 4]], image[[1, 4]])


@pytest.mark.parametrize("shape", [(2, 33, 4003), (7, 1001, 136), (64, 20_000, 7), (5, 8, 20_000)])
def test_a_few_rows_times_a_large_matrix(shape, generator):
    left, right = designs.normal(shape[1::-1], generator).T, designs.normal(shape[1:], generator)
    torch.testing.assert_close(product(left, right), left @ right)
