"""The combined predictor: the sparse model and dense ones, each with the same covariates and background."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.family import Counts
from torchsparse_ts.core.run import RowIndex, Run
from torchsparse_ts.core.within_runs import run_means
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.estimation.select.automatic import cutoff_among
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.forecast import volatility
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.members import Samples
from torchsparse_ts.forecast.noise import Noise
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.forecast.stability import spectral_radius
from torchsparse_ts.forecast.stacking import stacked
from torchsparse_ts.linalg.rows import Rows, apply

MEMBERS = ("sparse", "near lags", "all lags", "pooled")
MAX_NUMBERS, ROWS_PER_LAG = 2**25, 20  # a longer record is thinned
MAX_LEVERAGE = 0.9
# The combination keeps at least this share of the sparse mean's distance from the ends of the range.
LEAST_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Inputs:
    """The lags as the members use them: measured from `centre` (runs, series), in each series' `unit`."""

    centre: Tensor
    unit: Tensor

    @classmethod
    def of(cls, sparse: LagProcess, run: Run) -> "Inputs":
        values = run.values
        run_index = run.run_index * sparse.background.run_levels
        centre = run_means(values.T.nan_to_num(0.0), (~values.T.isnan()).double(), run_index).T
        unit = (values - centre[run_index]).square().nanmean(0).sqrt()
        return cls(centre, unit.where(unit > 1e-14 * centre.abs().amax(0), 0.0))

    def centre_of(self, run_index: Tensor) -> Tensor:
        """(series, n or 1)."""
        return self.centre.T if len(self.centre) == 1 else self.centre.T[:, run_index]

    def standardised(self, values: Tensor, run_index: Tensor) -> Tensor:
        """Of (..., series, n)."""
        return (values - self.centre_of(run_index)).mul_(
            self.unit.reciprocal().nan_to_num(0.0, 0.0).unsqueeze(1)
        )

    def lags(self, windows: Tensor, run_index: Tensor) -> Tensor:
        """(series, n, lags): its own from lag 1 up, and in a panel those of the mean of all."""
        own = self.in_time_order(windows, run_index).flip(0).movedim(0, -1)
        return own if len(own) == 1 else torch.cat([own, own.mean(0).expand_as(own)], -1)

    def in_time_order(self, windows: Tensor, run_index: Tensor) -> Tensor:
        """(lags, series, n)."""
        return self.standardised(windows.T.unflatten(0, (-1, len(self.unit))), run_index)


@dataclass(frozen=True, eq=False)
class Combined(LagProcess):
    """The `sparse` mean and the dense members, with these `weights` (series, members).

    The members add up to coefficients on a series' `own` lags and the panel's `mean` lags, both (lags,
    series) in time order, and on the `carried` columns (series, c), which end with a constant.

    Coefficients err by `root` times standard normals, for a unit of noise. A path keeps its own `errors`,
    which act on lags within the `reach` (2, series) that was seen, so that they cannot make it explode.
    The variance is the sparse model's times `scale`, or for counts a power law with parameters `h`.
    Errors on new rows are `optimism` (series,) times as large as on the fitted ones.
    """

    sparse: LagProcess
    inputs: Inputs
    weights: Tensor
    own: Tensor
    mean: Tensor
    carried: Tensor
    root: Tensor
    reach: Tensor
    scale: Tensor
    optimism: Tensor
    h: Tensor | None = None
    shocks: Noise | None = None
    errors: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, sparse: LagProcess, run: Run) -> "Combined":
        """From the `run` that was fitted."""
        fit = sparse.fit
        inputs = Inputs.of(sparse, run)
        memory = sparse.memory
        count = len(run.series)
        n = len(run.values) - memory
        width = count * (2 * memory + run.covariates.shape[1] + 1)
        every = max(1, min(math.ceil(n * width / MAX_NUMBERS), n // (ROWS_PER_LAG * memory)))
        rows = slice(memory, None, every)
        run = run.filled()
        windows = sparse.lags.windows(run)[::every]
        used = fit.design.frequency.expand(count, -1)[:, ::every]
        response = fit.design.response.expand(count, -1)[:, ::every]
        mean, features = sparse.expected(windows, run, rows)
        lags = inputs.lags(windows, run.run_index[rows])
        carried = pad(sparse.beside_lags(features, run, rows), (0, 0, 0, 1), value=1.0).mT
        standardised = inputs.standardised(response, run.run_index[rows])

        def weighted(root: Tensor) -> Samples:
            return Samples(standardised * root, lags * root.unsqueeze(-1), carried * root.unsqueeze(-1), used)

        samples = weighted(used)
        order = torch.arange(1.0, memory + 1).double()
        near, _ = samples.ridge(1 / order)
        flat, root = samples.ridge(torch.ones_like(order))
        members = [near, flat, samples.pooled()] if count > 1 else [near, flat]
        residuals = [samples.residuals(each.coef) * inputs.unit[:, None] for each in members]
        errors = torch.stack([(response - mean) * used, *residuals], -1).nan_to_num(0.0)
        leverages = torch.stack(
            [_sparse_leverage(sparse)[:, ::every], *(each.leverage for each in members)], -1
        )
        held_out = (errors / (1 - leverages.clamp_max(MAX_LEVERAGE))).nan_to_num(0.0)
        unit = sparse.error_unit[:, ::every]
        weights = stacked(held_out / unit.unsqueeze(-1))
        optimism = apply(held_out, weights).norm(dim=1) / apply(errors, weights).norm(dim=1)

        coef = torch.einsum("sm,msp->sp", weights[:, 1:], torch.stack([each.coef for each in members]))
        coef[:, 0] += _lost_persistence(sparse, coef[:, :memory].sum(1), weights[:, 0])
        levelled = samples if (unit == 1).all() else weighted(used / unit)
        process = cls(
            fit=fit,
            memory=memory,
            background=sparse.background,
            levels=sparse.levels,
            lags=sparse.lags,
            has_law=sparse.has_law,
            sparse=sparse,
            inputs=inputs,
            weights=weights,
            own=coef[:, :memory].T.flip(0),
            mean=coef[:, memory:].T.flip(0),
            carried=levelled.on_carried(coef, 1 - weights[:, :1]),
            root=samples.error_root(root) / every**0.5,
            reach=torch.stack(lags[..., :memory].flatten(1).aminmax(dim=1)),
            scale=torch.ones(count, 1).double(),
            optimism=optimism.nan_to_num(1.0),
        )
        return process._calibrated(response, process.expected(windows, run, rows)[0], features, used)

    def _calibrated(self, response: Tensor, mean: Tensor, features: Rows, used: Tensor) -> "Combined":
        """With the variance and the noise of its own residuals."""
        family = self.fit.family
        shape = mean.shape
        if self.has_law and isinstance(family, Counts):
            process = replace(self, h=PowerLaw.for_each(response, mean.view_as(response), used))
        else:
            squares = ((response - mean).square() / self.fit.variance_at(features, mean) * used).sum(
                1, keepdim=True
            )
            process = replace(self, scale=(squares / used.sum(1, keepdim=True)).clamp_min(1e-12))
        variance = process.variance(features, mean)
        known = mean.masked_fill(used.view(shape) == 0, torch.nan)
        return replace(
            process,
            shocks=Noise.of(family, response.reshape(shape), known, variance, self.has_law).steadied(),
        )

    @cached_property
    def noise(self) -> Noise:
        assert self.shocks is not None
        return self.shocks

    @property
    def member_weights(self) -> dict[str, Tensor]:
        return dict(zip(MEMBERS, self.weights.T, strict=False))

    @cached_property
    def growth(self) -> Tensor:
        """(series,): the largest autoregressive root, here or in the sparse model, and at least 1."""
        own = self.own.flip(0) + self.weights[:, 0] * _own_feedback(self.sparse)
        # Only lags that sum to over 1 have a real root above it.
        roots = [spectral_radius(lags[:, None, None]) if lags.sum() > 1 else 1.0 for lags in own.T.numpy()]
        return own.new_tensor(roots).clamp_min(max(1.0, self.sparse.spectral_radius))

    def unknown(self, run: Run) -> Tensor:
        return self.sparse.unknown(run)

    @property
    def history_rows(self) -> int:
        return self.memory + volatility.RECENT_ROWS * self.noise.changes

    def paths(self, origins: Origins, n_paths: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return LagProcess.paths(self._with_present_noise(origins), origins, n_paths, generator)

    def _with_present_noise(self, origins: Origins) -> "Combined":
        if not self.noise.changes or (self.sparse.uses_covariates and origins.guesses_covariates):
            return self
        run = origins.run
        mean = self.one_step_means(run)
        variance = self.one_step_variances(run, mean.nan_to_num(1.0))
        shocks = torch.full_like(run.values, torch.nan)
        shocks[self.memory :] = (run.observed[self.memory :] - mean.T) / torch.atleast_2d(variance).T.sqrt()
        shocks[run.age < self.memory] = torch.nan
        return replace(self, shocks=self.noise.after(origins.latest(shocks, volatility.RECENT_ROWS)))

    def expected(self, windows: Tensor, run: Run, rows: RowIndex) -> tuple[Tensor, Rows]:
        sparse, features = self.sparse.expected(windows, run, rows)
        run_index = run.run_index[rows]
        inputs = self.inputs
        lags = inputs.in_time_order(windows, run_index)
        carried = self.sparse.beside_lags(features, run, rows).transpose(0, 1)
        centre = inputs.centre_of(run_index)
        unit = inputs.unit.unsqueeze(1)
        share = self.weights[:, :1]
        dense = self.carried[:, -1:].repeat(1, len(windows))
        _add_products(dense, lags, self.own.unsqueeze(2))
        _add_products(dense, carried, self.carried.T[:-1].unsqueeze(2))
        if len(self.mean):
            dense.addmm_(self.mean.T, lags.mean(1))
        mean = dense.mul_(unit).addcmul_(share, sparse).add_((1 - share) * centre)
        mean = self._bounded(mean.view_as(sparse), sparse)
        if self.errors is None:
            return mean, features
        on_lags, on_carried = self.errors
        error = on_carried[-1].clone()
        _add_products(error, _between(lags, *self.reach.unsqueeze(2)), on_lags)
        _add_products(error, carried, on_carried[:-1])
        # The errors come from the noise of usual rows. That of a high path would feed on itself.
        usual = _between(torch.atleast_2d(mean), centre - unit, centre + unit).view_as(mean)
        noise = self.variance(features, usual).sqrt()
        return self._bounded(error.view_as(mean).mul_(noise).add_(mean), mean), features

    def variance(self, features: Rows, mean: Tensor) -> Tensor:
        if self.h is not None:
            return PowerLaw.variance(self.h, mean).view_as(mean)
        return (self.sparse.variance(features, mean) * self.scale).view_as(mean)

    def for_paths(self, n_paths: int, generator: torch.Generator) -> "Combined":
        draws = torch.randn(*self.root.shape[:2], n_paths, generator=generator, dtype=torch.float32)
        on_lags, on_carried = (self.root @ draws.to(self.root)).transpose(0, 1).tensor_split([self.memory])
        return replace(self, errors=(on_lags.flip(0), on_carried))

    def _bounded(self, mean: Tensor, inside: Tensor) -> Tensor:
        family = self.fit.family
        if (is_positive := torch.as_tensor(family.lower == 0)).any():
            mean = mean.maximum((LEAST_SHARE * inside).add_(torch.where(is_positive, 0.0, -math.inf)))
        return mean.minimum(1 - LEAST_SHARE * (1 - inside)) if family.upper == 1 else mean


def _add_products(total: Tensor, columns: Tensor, coef: Tensor) -> None:
    """Add `columns` (m, series or 1, n) times `coef` (m, series, n or 1) to `total` (series, n)."""
    for column, own in zip(columns, coef, strict=True):
        total.addcmul_(column, own)


def _between(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`clamp`, which is slow with tensors for bounds."""
    return values.maximum(low).minimum(high)


def _own_feedback(sparse: LagProcess) -> Tensor:
    """(lags, series): each series' coefficients on its own lags; 0 where the mean is not linear."""
    if not is_plain(sparse.fit):
        return torch.zeros(1, 1, dtype=torch.float64)
    return torch.from_numpy(sparse.feedback()).diagonal(dim1=1, dim2=2)


def _lost_persistence(sparse: LagProcess, dense: Tensor, share: Tensor) -> Tensor | float:
    """Least squares understates a sum ρ of own lags by (1 + 3ρ) / n (Kendall, 1954), and so distant bands.

    `dense` is the members' part of that sum. What is given back stops short of making the fit explosive.
    """
    if not is_plain(sparse.fit):
        return 0.0
    whole = dense + share * _own_feedback(sparse).sum(0)
    room = 1 - whole if len(whole) == 1 else (1 - whole).clamp_max(1 - sparse.spectral_radius)
    return ((1 + 3 * whole) / sparse.fit.n_rows).minimum(room).clamp_min(0)


def _sparse_leverage(sparse: LagProcess) -> Tensor:
    """A term that passed its cutoff narrowly fits its own noise much more than its leverage says."""
    fit = sparse.fit
    if fit.joint is not None:
        return torch.zeros_like(fit.design.response)
    chosen = fit.active & ~fit.terms.kept
    cutoff = cutoff_among(fit.theta.new_tensor(len(fit.terms)))
    excess = (fit.theta / fit.theta_stderr).abs().nan_to_num(0.0) - cutoff
    more = (cutoff * (-excess.clamp_min(0).square() / 2).exp() * chosen).sum(-1, keepdim=True)
    return Probe.of(fit).leverage.cpu() * (1 + more / fit.active.sum(-1, keepdim=True).clamp_min(1))
