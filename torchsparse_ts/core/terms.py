"""What is known of each coefficient before a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum, auto
from functools import cached_property
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import moved


class Group(IntEnum):
    """What a term stands for. Terms come in this order, and the first two kinds make up `coef_`."""

    LINK = auto()  # one source's value, at one lag if it has any
    OTHER = auto()  # a regression's column, a basis function, or a parameter of the user's drift
    BLOCK = auto()  # a column of one of the user's blocks
    EXOG = auto()
    EXOG_LAG = auto()
    DETERMINISTIC = auto()
    BACKGROUND = auto()  # what the library found by itself, and keeps out of the tables
    INTERCEPT = auto()


@dataclass(frozen=True, eq=False)
class Terms:
    """The p terms of a design.

    Attributes
    ----------
    name, group : ndarray (p,)
    sources, lag : ndarray (p,)
        A tuple of the series or marks that a term depends on; and its lag or block, from 1, else 0.
    category : ndarray (p,)
        A number that the levels of one categorical covariate share, else −1.
    feature : ndarray (p,)
        If a drift's features are selected whole, the one that a parameter belongs to; else −1.
    kept, positive : Tensor (..., p)
        The terms that are never penalised, and those that may not be negative.
    tentative : Tensor (..., p)
        Kept terms that the user did not ask for, which a last revision of the support may drop.
    preferred : Tensor (..., p)
        Terms that stay when the data cannot tell them from a stand-in: a target's own past.
    derived : Tensor (..., p)
        Terms whose columns are combinations of the others, as a factor's lags are of the series' lags.
    barred : Tensor (..., p)
        Terms that the user ruled out, which are never selected or tested.
    """

    name: np.ndarray
    group: np.ndarray
    sources: np.ndarray
    lag: np.ndarray
    category: np.ndarray
    feature: np.ndarray
    kept: Tensor
    positive: Tensor
    tentative: Tensor
    preferred: Tensor
    derived: Tensor
    barred: Tensor

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        group: Group = Group.OTHER,
        sources: Iterable[Iterable[int]] | None = None,
        lag: Any = 0,
        positive: bool = False,
        device: torch.device = CPU,
    ) -> "Terms":
        """Terms of one group. The intercept and deterministic terms are kept."""
        count = len(names)

        def mask(value: bool) -> Tensor:
            return torch.full((count,), value, device=device)

        return cls(
            name=np.array(names, dtype=object),
            group=np.full(count, group),
            sources=np.fromiter(repeat(()) if sources is None else map(tuple, sources), object, count),
            lag=np.full(count, lag),
            category=np.full(count, -1),
            feature=np.full(count, -1),
            kept=mask(group >= Group.DETERMINISTIC),
            positive=mask(positive),
            tentative=mask(False),
            preferred=mask(False),
            derived=mask(False),
            barred=mask(False),
        )

    def __len__(self) -> int:
        return len(self.name)

    def __add__(self, other: "Terms") -> "Terms":
        """These terms, then `other`."""
        return Terms(*(_joined(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)))

    def __getitem__(self, mask: np.ndarray) -> "Terms":
        return Terms(*(getattr(self, f.name)[..., np.flatnonzero(mask)] for f in fields(self)))

    def to(self, device: torch.device) -> "Terms":
        return moved(self, device)

    @property
    def selects_inputs(self) -> bool:
        return bool((self.feature >= 0).any())

    @cached_property
    def leader(self) -> Tensor:
        """The first term of each term's group, (p,). One of no feature or category is a group alone."""
        label = np.where(self.feature >= 0, self.feature, -1 - np.arange(len(self)))
        label = np.where(self.category >= 0, len(self) + self.category, label)
        _, first, group = np.unique(label, return_index=True, return_inverse=True)
        return torch.as_tensor(first[group], device=self.kept.device)

    @cached_property
    def groups(self) -> Tensor:
        """A mask (..., p, p) of the pairs of terms that are selected together. A kept term is in none."""
        return (self.leader.unsqueeze(1) == self.leader) & ~self.kept.unsqueeze(-1)

    @property
    def n_groups(self) -> Tensor:
        is_leader = self.leader == torch.arange(len(self), device=self.kept.device)
        return (is_leader & ~self.kept).sum(-1, keepdim=True).clamp_min(1)

    @property
    def n_main(self) -> int:
        return int((self.group < Group.BLOCK).sum())

    @cached_property
    def shown(self) -> np.ndarray:
        """Where the terms are that users see, and whose positions they count."""
        return np.flatnonzero(self.group != Group.BACKGROUND)

    @cached_property
    def source(self) -> np.ndarray:
        """The one source of each term that has just one, else −1."""
        return np.array([each[0] if len(each) == 1 else -1 for each in self.sources], dtype=int)

    def by_source(self, count: int) -> Tensor:
        """The terms that depend on each of `count` sources, (count, most), padded with −1."""
        lists: list[list[int]] = [[] for _ in range(count)]
        for term, sources in enumerate(self.sources):
            for source in sources:
                lists[source].append(term)
        return pad_sequence([torch.tensor(each, dtype=torch.long) for each in lists], True, -1)

    def in_categories(self, categories: list[list[str]]) -> "Terms":
        """These terms, with the levels of each of the `categories` unpenalised, to stay or go together."""
        category = np.full(len(self), -1)
        for number, names in enumerate(categories):
            category[np.isin(self.name, names)] = number
        levels = torch.from_numpy(category >= 0)
        return replace(self, category=category, kept=self.kept | levels, tentative=self.tentative | levels)

    def preferring_own(self, n_series: int) -> "Terms":
        """These terms, with each target's own past preferred to a stand-in from another series."""
        own = self.source == np.arange(n_series)[:, None]
        return replace(self, preferred=self.preferred | torch.from_numpy(own)) if n_series > 1 else self

    @property
    def own(self) -> Tensor:
        """The terms of each target's own series: (targets, p), or (p,) for one series."""
        own = self.source == np.arange(self.source.max() + 1)[:, None]
        return torch.as_tensor(own, device=self.kept.device).squeeze(0)

    def allowing(self, links: Tensor) -> "Terms":
        """These terms, with those barred whose source the mask `links` (target, source) denies a target."""
        barred = torch.zeros(len(links), len(self) + 1, dtype=torch.bool)
        for allowed, terms in zip(links.T, self.by_source(len(links)), strict=True):
            barred[:, terms] |= ~allowed.unsqueeze(1)
        barred = barred[:, :-1].squeeze(0)  # The last column took the padding of `by_source`.
        return replace(self, barred=barred, kept=self.kept & ~barred)

    def allowed_links(self, count: int) -> np.ndarray:
        """The mask (target, source) among `count` series that `allowing` was given, or else all."""
        barred = self.barred.expand(count, -1).cpu().numpy()
        target, term = np.nonzero(barred & (self.source >= 0))
        allowed = np.ones((count, count), dtype=bool)
        allowed[target, self.source[term]] = False
        return allowed

    def keeping(self, keep: Any) -> "Terms":
        """These terms, with those that the user's `keep` names kept as well."""
        if keep is None:
            return self
        if isinstance(keep, str) and keep == "own" and self.source.max() >= 0:
            named = self.own
        else:
            mask = np.zeros(len(self), dtype=bool)
            mask[self.positions(keep, "keep")] = True
            named = torch.as_tensor(mask, device=self.kept.device)
        return replace(self, kept=self.kept | named, tentative=self.tentative & ~named)

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """The main terms of `values` (..., p); for a panel's lags, as (lag, target, source)."""
        main = values[..., : self.n_main]
        if values.ndim == 1 or not self.lag.any():
            return main
        return main.reshape(len(main), self.lag.max(), -1).transpose(1, 0, 2)

    def positions(self, terms: Any, argument: str) -> list[int]:
        """Where the terms are, given by position, by a mask, by name, or by the name of a whole tensor."""
        count = len(self.shown)
        if isinstance(terms, Tensor | np.ndarray):
            terms = terms.tolist()
        terms = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
        if terms and all(isinstance(term, bool | np.bool_) for term in terms):
            if len(terms) == count - 1 and self.group[-1] == Group.INTERCEPT:
                terms.append(False)
            if len(terms) != count:
                raise ValueError(f"{argument} is a mask of length {len(terms)}, but there are {count} terms.")
            return self.shown[terms].tolist()
        where: dict[str, list[int]] = {}
        for position, name in enumerate(self.name):
            for key in {name} if self.group[position] == Group.EXOG_LAG else {name, name.partition("[")[0]}:
                where.setdefault(key, []).append(position)
        found = []
        for term in terms:
            if isinstance(term, Integral) and str(term) in where:
                found += where[str(term)]  # as in pandas, a label comes before a position
            elif isinstance(term, Integral) and -count <= int(term) < count:
                found.append(int(self.shown[int(term)]))
            elif term in where:
                found += where[term]
            else:
                raise ValueError(
                    f"{argument} names {term!r}, which is not among the {count} terms, such as "
                    f"{list(self.name[:3])}."
                )
        return found


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second])
    batch = broadcast(first.shape[:-1], second.shape[:-1])
    return torch.cat([first.expand(*batch, -1), second.expand(*batch, -1)], -1)
