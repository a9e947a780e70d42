"""The settings of a report, and the TOML file in which a laboratory stores them."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from coalscope._utils.atomic_write import FilePath
from coalscope._utils.errors import CoalscopeError
from coalscope.data.legend import Class
from coalscope.io.specimens import Patterns

# The text settings that the first page and the workbook list, with their headings.
HEADER_FIELDS = {
    "sample": "Sample",
    "client": "Client",
    "report_number": "Report number",
    "revision": "Revision",
    "receipt_date": "Received",
    "analysis_date": "Analysed",
    "preparation": "Preparation",
    "objective": "Objective",
    "analyst": "Analyst",
    "approver": "Approver",
}
_NUMBER_SETTINGS = ("default_pixel_size", "smallest", "spot")
_CUMULATIVE_SETTINGS = ("exclude", "leave_out", "minerals", "pore")
_TEXT_TABLES = ("names", "custom_fields")  # their values may be written as numbers or dates
_TABLE_VALUE_TYPES = {
    "weights": int | float,
    "practice": int | float | str | dict,
    "groups": list | str,
    "specimens": list | str,
}
_KEY_ALIASES = {
    "colors": "colours",
    "lab": "laboratory",
    # One file serves every sample, so its pixel size must not replace one that an image states.
    "pixel_size": "default_pixel_size",
}
_OBSOLETE_KEYS = ("points",)  # accepted and ignored, so that files of 0.2.0 still open


@dataclass(frozen=True)
class Settings:
    """What a report measures and states. A class is given by its mask value or by its name.

    Parameters
    ----------
    title : str
        The heading of the first page.
    pixel_size : float, optional
        In µm, for every field. It replaces what the files state.
    names : dict
        A new name for each class.
    exclude : list
        Classes or groups to leave out of the denominator, in addition to resin.
    groups : dict of str to list
        Classes or other groups to add up under one name.
    pore : list
        The classes measured as pores. By default, those whose role is "pore".
    weights : dict
        The weight of each class or group in an optical texture index.
    specimens : dict of str to list of str
        Patterns, such as "A1_*", for the file names of each specimen. By default, the specimen
        that `segment` recorded, or else the subdirectory.
    plane : int, optional
        The image of each stack that the masks belong to. Labels from `segment` record theirs.
    laboratory : str
        The laboratory's name, followed by the lines of its address.
    sample : str
        The name of the sample. It also names a lone specimen in the tables.
    client, analyst, preparation, objective, remarks : str
        Text for the first page.
    order : list
        The classes or groups to list first. By default, vitrinite, liptinite and inertinite.
    colours : dict
        A colour for each class, as ``"#rrggbb"`` or by name. Here, in `order` and in `roles`, a
        class that the masks lack is ignored, so that one file serves every sample.
    appendix : bool
        Whether the report of one specimen ends with each field's figures and more micrographs.
    minerals : list
        The classes left out on the mineral-free basis. By default, those whose role is "mineral".
    leave_out : list of (x, y, width, height)
        Boxes, in pixels, that are not measured in any field, such as a scale bar. A negative x or
        y counts from the right or the bottom.
    smallest : float, optional
        The minimum diameter of a pore, as in `measure.pores`.
    split_pores : bool
        Whether pores that touch are split at their throats.
    reflectance_of : list
        The classes or groups whose reflectance is read, each by itself. By default, vitrinite.
    spot : float
        The side of the square spot of one reading, in µm.
    practice : dict
        Parameters of `reflectance.Practice`, such as the limits of the ranks.
    roles : dict
        The role of a class, where its name implies another: "vitrinite", "liptinite",
        "inertinite", "mineral", "pore", "excluded" or "other".
    default_pixel_size : float, optional
        In µm, for the fields whose files state none. It is ``pixel_size`` in a settings file.
    report_number, revision, approver, receipt_date, analysis_date : str
        Text for the first page.
    custom_fields : dict of str to str
        Further headings for the first page, each with its text.

    Examples
    --------
    >>> _ = Path("lab.toml").write_text('exclude = ["resin"]')
    >>> Settings.read("lab.toml", sample="Seam 4", exclude=["pyrite"]).exclude
    ['resin', 'pyrite']
    """

    title: str = "Image analysis report"
    pixel_size: float | None = None
    names: Mapping[Class, str] = field(default_factory=dict)
    exclude: Sequence[Class] = ()
    groups: Mapping[str, Sequence[Class]] = field(default_factory=dict)
    pore: Sequence[Class] = ()
    weights: Mapping[Class, float] = field(default_factory=dict)
    specimens: Patterns = field(default_factory=dict)
    _: KW_ONLY
    plane: int | None = None
    laboratory: str = ""
    client: str = ""
    sample: str = ""
    analyst: str = ""
    preparation: str = ""
    objective: str = ""
    remarks: str = ""
    order: Sequence[Class] = ()
    colours: Mapping[Class, str] = field(default_factory=dict)
    appendix: bool = True
    minerals: Sequence[Class] = ()
    leave_out: Sequence[Sequence[int] | str] = ()
    smallest: float | None = None
    split_pores: bool = False
    reflectance_of: Sequence[Class] = ()
    spot: float = 4.0
    practice: Mapping[str, Any] = field(default_factory=dict)
    roles: Mapping[Class, str] = field(default_factory=dict)
    default_pixel_size: float | None = None
    report_number: str = ""
    revision: str = ""
    approver: str = ""
    receipt_date: str = ""
    analysis_date: str = ""
    custom_fields: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: FilePath, **changes: Any) -> Self:
        """Read settings from a TOML file, whose keys are the names of the parameters.

        Parameters
        ----------
        path : path
            The file, in UTF-8.
        **changes
            Settings that replace the file's, such as this sample's `client`. Tables, such as
            `colours`, and `exclude`, `leave_out`, `minerals` and `pore` add to the file's.

        Returns
        -------
        Settings
        """
        values = _read_toml(Path(path))
        for name, value in changes.items():
            if name in values and isinstance(value, Mapping):
                values[name] |= value
            elif name in values and name in _CUMULATIVE_SETTINGS:
                values[name] += _to_list(value, name)
            else:
                values[name] = value
        return cls(**values)

    @property
    def header_fields(self) -> list[tuple[str, str]]:
        """The heading and the text of each header field that is set, the custom ones last."""
        standard = [(heading, getattr(self, name)) for name, heading in HEADER_FIELDS.items()]
        pairs = [*standard, *self.custom_fields.items()]
        return [(heading, str(text)) for heading, text in pairs if text != ""]


class _LiteralFloat(float):
    """A TOML float whose `str` is its source text, so that ``sample = 24.10`` is not "24.1"."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return getattr(self, "text", super().__str__())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
        table = tomllib.loads(text, parse_float=_LiteralFloat)
        values: dict[str, Any] = {}
        for key, value in table.items():
            if (name := _normalize_key(key)) in values:
                raise CoalscopeError(f"{key} is set twice. Keep one line.")
            if name not in _OBSOLETE_KEYS:
                values[name] = _parse_value(name, key, value)
    except UnicodeDecodeError:
        raise CoalscopeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise CoalscopeError(
            f'{path}: {error}. Write each setting once, as analyst = "A name", with straight '
            "quotes around text and a point in decimals."
        ) from None
    except CoalscopeError as error:
        raise CoalscopeError(f"{path}: {error}") from None
    return values


def _list_setting_names() -> list[str]:
    return [setting.name for setting in fields(Settings)]


def _normalize_key(key: str) -> str:
    name = key.strip().casefold().replace("-", "_").replace(" ", "_")
    name = _KEY_ALIASES.get(name, name)
    if name in (*_list_setting_names(), *_OBSOLETE_KEYS):
        return name
    matches = get_close_matches(name, _list_setting_names(), 1)
    hint = f"Is it {matches[0]}?" if matches else "Put your own headings under [custom_fields]."
    raise CoalscopeError(f"no setting is called {key!r}. {hint}")


def _parse_value(name: str, key: str, value: Any) -> Any:
    """Return `value` as the type of the setting `name`, which the file spells as `key`."""
    default = getattr(Settings(), name)
    if name in _NUMBER_SETTINGS:
        requirement = "a number above 0, without quotes"
        if type(value) in (int, _LiteralFloat) and 0 < value < math.inf:
            return float(value)
    elif name == "plane":
        requirement = "a whole number of 0 or more, without quotes"
        if type(value) is int and value >= 0:
            return value
    elif isinstance(default, bool):
        requirement = "true or false"
        if isinstance(value, bool):
            return value
    elif isinstance(default, str):
        requirement = "text"
        if not isinstance(value, list | dict):
            return str(value).strip()
    elif isinstance(default, tuple):
        requirement = "a list"
        if not any(isinstance(item, dict | float | bool) for item in _to_list(value, name)):
            return _to_list(value, name)
    else:
        requirement = f"a table, headed [{name}]"
        if isinstance(value, dict):
            return _parse_table(name, key, value)
    raise CoalscopeError(f"{key} must be {requirement}, not {value!r}.")


def _parse_table(name: str, key: str, table: dict[str, Any]) -> dict[str, Any]:
    # In TOML, every line after a heading belongs to its table. These two are also class names.
    if misplaced := table.keys() & set(_list_setting_names()) - {"pore", "minerals"}:
        raise CoalscopeError(f"{min(misplaced)} is under [{key}]. Move it above the first heading.")
    values: dict[str, Any] = {}
    for item, value in table.items():
        if name in _TEXT_TABLES and not isinstance(value, list | dict):
            values[item] = str(value).strip()
        elif isinstance(value, _TABLE_VALUE_TYPES.get(name, str)):
            values[item] = float(value) if isinstance(value, float) else value
        else:
            raise CoalscopeError(
                f"under [{key}], {item} cannot be {value!r}. Write text in quotes, and numbers "
                "without them."
            )
    return values


def _to_list(value: Any, name: str) -> list[Any]:
    """Wrap a single class, or a single box of `leave_out`, in a list."""
    if not isinstance(value, list | tuple):
        return [value]
    is_box = name == "leave_out" and value and isinstance(value[0], int)
    return [value] if is_box else list(value)
