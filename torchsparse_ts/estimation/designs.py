"""Build a `Design` from features and the user's options, and rearrange that of a vector drift."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Design
from torchsparse_ts.core.drift import Drift
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.laws.own_loss import as_loss
from torchsparse_ts.estimation.means.own_drift import own_drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.means.vector import COPIES, Apart, Stacked, repeated, shared_rows
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.self_weights import self_weights
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.rows import Rows

# A problem holds about this many columns of its own at a time: refits, weights and residuals.
WORKING_COLUMNS = 32
RESULT_COLUMNS = 6
# A fit needs this many rows beyond one for each kept term.
SPARE_ROWS = 4


def design_of(
    features: Rows,
    response: Tensor,
    columns: Terms,
    options: Options,
    *,
    positive_intercept: bool = False,
    frequency: Tensor | None = None,
    duration: Tensor | None = None,
    end_features: Rows | None = None,
    gaps: Rows | None = None,
    has_feedback: bool = False,
) -> Design:
    """The design with the user's drift, kept terms and self-weights, for features named by `columns`."""
    drift: Drift
    if callable(options.drift):
        drift, theta, terms, bounds = own_drift(features, columns, options)
    else:
        drift, theta, _ = as_drift(options.drift, options.theta_init, features.first)
        if drift.requirement and ((response < drift.lower) | (response > drift.upper)).any():
            raise ValueError(drift.requirement)
        intercept = Terms.of(
            ["intercept"], Group.INTERCEPT, positive=positive_intercept, device=response.device
        )
        terms = (columns + intercept).keeping(options.keep)
        theta = pad(theta, (0, 1))
        bounds = None
    if options.loss is not None:
        if drift.loss.is_likelihood:
            raise ValueError("A drift that returns a law is fitted by its likelihood, so leave loss out.")
        drift = replace(drift, loss=as_loss(options.loss, response))
    one = response.new_ones(1)
    if frequency is None:
        frequency = one.expand(features.n_rows)
    _require_rows(frequency, terms)
    design = Design(
        drift=drift,
        features=features,
        response=response,
        terms=terms,
        frequency=frequency,
        precision=self_weights(options.self_weight, features),
        duration=one if duration is None else duration,
        theta_init=theta,
        end_features=end_features,
        gaps=gaps,
        bounds=bounds,
        # The correction for feedback is that of least squares.
        has_feedback=has_feedback and drift.loss.is_quasi_likelihood,
        first_row=int(columns.lag.max()),
    )
    _require_room(design)
    if drift.loss.responses > 1:
        return _one_law_for_all(design)
    return _end_to_end(design) if drift.outputs > 1 else design


def with_instruments(design: Design, instruments: Rows) -> Design:
    outputs = design.drift.outputs
    return replace(design, instruments=repeated(instruments, outputs) if outputs > 1 else instruments)


def by_output(design: Design) -> Design:
    """A vector drift's design, with a target for each output."""
    assert isinstance(design.drift, Stacked)
    outputs = design.drift.outputs
    n = design.features.n_rows // outputs

    def once(features: Rows) -> Rows:
        rows = features.read(slice(0, n))
        return Rows((rows.unsqueeze(-3) if features.batch else rows,))

    return Design(
        drift=Apart(design.drift.function, outputs),
        features=once(design.features),
        response=design.response.unflatten(-1, (outputs, n)),
        terms=design.terms,
        frequency=design.frequency.unflatten(-1, (outputs, n)),
        precision=design.precision.unflatten(-1, (outputs, n)),
        duration=design.duration.unflatten(-1, (outputs, n)),
        theta_init=design.theta_init.unsqueeze(-2),
        end_features=design.end_features and once(design.end_features),
        resolution=None if design.resolution is None else design.resolution.unflatten(-1, (outputs, n)),
        has_feedback=design.has_feedback,
    )


def _end_to_end(design: Design) -> Design:
    """A vector drift's targets as one response, since they share one θ."""
    outputs = design.drift.outputs
    response = design.response
    _require_series(response, outputs)
    return replace(
        design,
        features=repeated(design.features, outputs),
        response=response.flatten(-2),
        frequency=design.frequency.expand_as(response).flatten(-2),
        precision=design.precision.expand_as(response).flatten(-2),
        duration=design.duration.expand_as(response).flatten(-2),
        end_features=design.end_features and repeated(design.end_features, outputs),
        gaps=design.gaps and repeated(design.gaps, outputs),
    )


def _one_law_for_all(design: Design) -> Design:
    """The targets as the responses of one law, which needs all the cells of a row."""
    _require_series(design.response, design.drift.loss.responses)
    return replace(
        design,
        features=Rows((shared_rows(design.features),)),
        response=design.response.flatten(-2),
        frequency=design.frequency.expand_as(design.response).amin(-2),
    )


def _require_series(response: Tensor, count: int) -> None:
    targets = response.shape[-2] if response.ndim > 1 else 1
    if targets != count:
        raise ValueError(f"The drift returns {count} values a row, but there are {targets} series.")


def _require_rows(frequency: Tensor, terms: Terms) -> None:
    rows = frequency.sum(-1).min()
    needed = terms.kept.sum(-1).max() + SPARE_ROWS
    if rows < needed:
        raise ValueError(
            f"Too few rows to fit: n_samples={int(rows)} are usable, and {int(needed)} are needed."
        )


def _require_room(design: Design) -> None:
    """Refuse a design of which not even one problem's work, beside all results, fits in memory."""
    n = design.features.n_rows
    p = len(design.terms)
    count = design.batch.numel()
    if design.drift.outputs > 1:
        numbers = COPIES * count * n * design.features.n_columns
        what = f"A drift with {count:,} × {n:,} values and {p:,} parameters"
    else:
        numbers = (n + p) * (RESULT_COLUMNS * count + WORKING_COLUMNS)
        what = f"Fitting {count:,} × {n:,} rows with {p:,} terms"
    require_memory(numbers, what, design.response.device)
