"""The table of class roles: what a class's name implies for percentages and reflectance.

References
----------
ICCP (1998), The new vitrinite classification, Fuel 77, 349; ICCP (2001), The new inertinite
classification, Fuel 80, 459; Sýkorová and others (2005), Classification of huminite, Int. J. Coal
Geol. 62, 85; Pickel and others (2017), Classification of liptinite, Int. J. Coal Geol. 169, 40.
"""

import re
from functools import lru_cache
from typing import Literal, get_args
from unicodedata import normalize

Role = Literal[
    "vitrinite", "liptinite", "inertinite", "mineral", "pore", "excluded", "other", "unlabelled"
]
ROLES: tuple[Role, ...] = get_args(Role)

_NAME_LISTS: dict[Role, str] = {
    "vitrinite": """
        vitrinite, telovitrinite, detrovitrinite, gelovitrinite, pseudovitrinite, telinite,
        collotelinite, vitrodetrinite, collodetrinite, corpogelinite, gelinite, collinite,
        telocollinite, desmocollinite, corpocollinite, gelocollinite, huminite, telohuminite,
        detrohuminite, gelohuminite, humotelinite, humodetrinite, humocollinite, textinite,
        ulminite, attrinite, densinite, corpohuminite, 镜质组, 镜质体""",
    "liptinite": """
        liptinite, exinite, sporinite, cutinite, resinite, alginite, telalginite, lamalginite,
        suberinite, chlorophyllinite, fluorinite, bituminite, exsudatinite, liptodetrinite,
        barkinite, 壳质组, 壳质体""",
    "inertinite": """
        inertinite, fusinite, semifusinite, pyrofusinite, oxyfusinite, degradofusinite, funginite,
        sclerotinite, secretinite, macrinite, micrinite, inertodetrinite, 惰质组, 惰质体""",
    "mineral": """
        mineral, mineral matter, clay, clay mineral, carbonate, sulfide, sulphide, sulfate,
        sulphate, silicate, oxide, iron oxide, pyrite, marcasite, quartz, silica, calcite, dolomite,
        ankerite, siderite, aragonite, kaolinite, illite, smectite, montmorillonite, chlorite,
        muscovite, mica, feldspar, apatite, gypsum, barite, baryte, rutile, anatase, shale, 矿物,
        矿物质""",
    "pore": "pore, pore space, porosity, void, 气孔, 孔隙",
    "excluded": """
        resin, epoxy, epoxy resin, polyester resin, acrylic resin, mounting resin, embedding resin,
        mount, mountant, mounting medium, mounting media, mounting material, embedding medium,
        embedding material, araldite, bakelite, lucite, 树脂, 环氧树脂, scale bar, data bar,
        caption""",
}
ROLE_NAMES: dict[Role, tuple[str, ...]] = {
    role: tuple(name.strip() for name in names.split(",")) for role, names in _NAME_LISTS.items()
}

# "Pore wall" is no pore and "mineral-free coal" no mineral, but "vitrinite A" is vitrinite.
_ROLES_BY_FIRST_WORD = ("vitrinite", "liptinite", "inertinite")
_ROLE_BY_KEY = {name.replace(" ", ""): role for role, names in ROLE_NAMES.items() for name in names}


@lru_cache(maxsize=1024)
def infer_role(name: str) -> Role:
    """Look up the default role of a class or group in `ROLE_NAMES`.

    Case, spaces, hyphens, digits, a plural "s" and a qualifier after ":", "(" or "," are ignored.
    A maceral is also recognized as the first word of a longer name.

    Parameters
    ----------
    name : str
        The name of the class or group.

    Returns
    -------
    str
        One of `ROLES`: "other" for a name that is not in the table.

    Examples
    --------
    >>> [infer_role(name) for name in ("Telocollinite", "semi-vitrinite", "Epoxy resin")]
    ['vitrinite', 'other', 'excluded']
    """
    head = re.split(r"[:(,]", normalize("NFKC", name).casefold())[0]
    words = re.findall(r"[^\W\d_]+", head)
    if role := _get_listed_role("".join(words)):
        return role
    first_word_role = _get_listed_role(words[0]) if words else None
    return first_word_role if first_word_role in _ROLES_BY_FIRST_WORD else "other"


def _get_listed_role(key: str) -> Role | None:
    return _ROLE_BY_KEY.get(key) or _ROLE_BY_KEY.get(key.removesuffix("s"))
