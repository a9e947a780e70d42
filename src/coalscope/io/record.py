"""The metadata of a label file, stored as JSON in its description."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from coalscope._utils.validation import check_pixel_size
from coalscope.data import Legend


@dataclass(frozen=True)
class Record:
    """The metadata of a label file.

    Parameters
    ----------
    legend : Legend, optional
        What each label stands for.
    pixel_size : float, optional
        The side of a pixel in µm.
    provenance : str, optional
        The writer's note of where the labels came from.

    Examples
    --------
    >>> record = Record(Legend({0: "pore"}), pixel_size=0.5)
    >>> Record.parse(record.text()) == record
    True
    """

    legend: Legend = field(default_factory=Legend)
    pixel_size: float | None = None
    provenance: str | None = None

    def __post_init__(self) -> None:
        check_pixel_size(self.pixel_size)

    def text(self) -> str:
        """Return the record as JSON. The keys are a file format, and never change."""
        fields = {
            "names": self.legend.names,
            "groups": self.legend.groups,
            "colours": self.legend.colours,
            "roles": self.legend.roles,
            "drawn_as": self.legend.drawn_as,
            "pixel_size": self.pixel_size and float(self.pixel_size),
            "provenance": self.provenance,
        }
        return json.dumps({"coalscope": fields}, default=int)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the record in a file's description, or None if another program wrote `text`."""
        if not text.startswith('{"coalscope": '):
            return None
        fields = json.loads(text)["coalscope"]

        def get_table(key: str) -> dict[int, Any]:
            return {int(label): value for label, value in fields.get(key, {}).items()}

        names = get_table("names")
        counts = Counter(names.values())  # version 0.1 let labels share a name
        legend = Legend(
            names={n: name if counts[name] == 1 else f"{name} ({n})" for n, name in names.items()},
            groups=fields.get("groups", {}),
            colours=get_table("colours"),
            roles=get_table("roles"),
            drawn_as=get_table("drawn_as"),
        )
        return cls(legend, fields["pixel_size"], fields["provenance"])
