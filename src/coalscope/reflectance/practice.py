"""The conventions for interpreting readings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from coalscope._utils.errors import CoalscopeError

_ISO_11760_RANKS = {
    "lignite": 0.0,
    "sub-bituminous": 0.4,
    "bituminous D": 0.5,
    "bituminous C": 0.6,
    "bituminous B": 1.0,
    "bituminous A": 1.4,
    "anthracite": 2.0,
    "beyond anthracite": 6.0,
}


@dataclass(frozen=True)
class Practice:
    """Figures that come from public summaries of standards, and could not be checked against them.

    Set them to those of the standard that your laboratory follows.

    Parameters
    ----------
    fewest_readings, fewest_for_blend : int
        A result from fewer readings gets a caveat: for one seam, and for a blend.
    reproducibility : float
        By how much two laboratories may differ. A mean that is this near the limit of its rank
        gets a caveat.
    v_type_width, v_type_start : float
        V-type n begins at ``v_type_start + n * v_type_width``.
    ranks : dict of str to float
        The reflectance at which each rank begins. By default, as in ISO 11760.

    Examples
    --------
    >>> Practice().rank(1.1), Practice(ranks={"soft": 0, "hard": 0.5}).rank(1.1)
    ('bituminous B', 'hard')
    """

    fewest_readings: int = 100
    fewest_for_blend: int = 250
    reproducibility: float = 0.08
    v_type_width: float = 0.1
    v_type_start: float = 0.0
    ranks: Mapping[str, float] = field(default_factory=_ISO_11760_RANKS.copy)

    def __post_init__(self) -> None:
        numbers = {name: value for name, value in vars(self).items() if name != "ranks"}
        for name, value in (numbers | dict(self.ranks)).items():
            if not isinstance(value, int | float | np.number) or not 0 <= value < np.inf:
                raise CoalscopeError(f"{name} must be a number of 0 or more, not {value!r}.")
        if self.v_type_width < 0.01:
            raise CoalscopeError(f"v_type_width must be 0.01 or more, not {self.v_type_width}.")

    @property
    def rank_scheme(self) -> str:
        """The name of the scheme behind `ranks`."""
        return "ISO 11760" if self.ranks == _ISO_11760_RANKS else "the laboratory's own limits"

    @property
    def blend_scheme(self) -> str:
        """The name of the scheme behind the blend code."""
        return "GOST 30313"

    def rank(self, mean: float) -> str:
        """Name the rank of a mean reflectance, rounded to two decimals as it is reported.

        Parameters
        ----------
        mean : float
            In per cent.

        Returns
        -------
        str
            The rank, or "" below the lowest limit.
        """
        ranks_below = [name for name, limit in self.ranks.items() if limit <= round(mean, 2)]
        return max(ranks_below, key=self.ranks.__getitem__, default="")


DEFAULT_PRACTICE = Practice()
