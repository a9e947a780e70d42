import numpy as np
import pandas as pd
import pytest
from scipy import stats

from coalscope.measure import compare_point_count, composition, read_point_count

NAMES = {0: "resin", 1: "vitrinite", 2: "inertinite", 3: "pyrite"}
MEASURED = composition(
    [np.tile(np.repeat(np.arange(4), [50, 60 + k, 20 - k, 20]), (12, 12)) for k in (-1, 0, 1)],
    names=NAMES,
    exclude="resin",
)


def read_count_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "count.csv").write_bytes(text.encode(encoding))
    return read_point_count(tmp_path / "count.csv")


@pytest.mark.parametrize(
    "text",
    [
        "class,points\nVitrinite,1200\nInertinite,400\n",
        "\ufeffPoint count, seam 4\r\n\r\nMaceral;No. of points;Vol. %\r\nVitrinite;1.200;75,0\r\n"
        ";;\r\nInertinite;400;25,0\r\nTotal;1.600;100\r\n",
        'Count , Class \n"1,200", Vitrinite\n400.0,Inertinite\n',
        "maceral\tpercent\nVitrinite\t75,0 %\nInertinite\t25%\n",
    ],
)
def test_read_point_count_accepts_spreadsheet_dialects(tmp_path, text):
    count = read_count_text(tmp_path, text)
    assert count.set_index("class")["percent"].to_dict() == {"Vitrinite": 75, "Inertinite": 25}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "headings"),
        ("class,points\n", "no count"),
        ("class,points\nvitrinite,many\n", "line 2 has 'many'"),
        ("class,points\nvitrinite,12.5\n", "line 2"),
        ("class,points\nvitrinite,\ninertinite,4\n", "line 2 has no points"),
        ("class,points\nvitrinite,-3\n", "line 2"),
        ("class,points\nvitrinite,1,200\ninertinite,4\n", "line 2 has more cells"),
        ("class,points\nvitrinite,3\nVitrinite,4\n", "line 3 counts Vitrinite a second time"),
        ("class,points\nvitrinite,3\ninertinite,4\ntotal,9\n", "add up to 7"),
        ("class,percent\nvitrinite,60\ninertinite,20\n", "add up to 80"),
        ("class,points\nvitrinite,3\n惰质组,4\n", "UTF-8"),
    ],
)
def test_read_point_count_rejects_invalid_files(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"count\.csv.*{message}"):
        read_count_text(tmp_path, text, "gbk")


def test_compare_point_count_aligns_basis(tmp_path):
    count = read_count_text(
        tmp_path,
        "sample,maceral,points\nA,Vitrinite,300\n,Inertinite,100\n,Pyrite,100\n,Resin,900\n"
        "B,Vitrinite,250\nB,Inertinite,250\n",
    )
    a, b = (compare_point_count(MEASURED, count, specimen) for specimen in "AB")
    assert a["lab_percent"].to_dict() == {"vitrinite": 60, "inertinite": 20, "pyrite": 20}
    assert not a["differs"].any()
    wilson = stats.binomtest(300, 500).proportion_ci(method="wilson")
    assert a.loc["vitrinite", ["lab_low", "lab_high"]].tolist() == pytest.approx(
        100 * np.r_[wilson]
    )
    assert b["difference"].tolist() == pytest.approx([25, -25])  # mineral-free, as B was counted
    assert b["differs"].all()
    with pytest.raises(ValueError, match="A, B"):
        compare_point_count(MEASURED, count)
    with pytest.raises(ValueError, match="same names"):
        compare_point_count(MEASURED, read_count_text(tmp_path, "class,points\nV,3\nI,4"))


COAL = {1: "vitrinite", 2: "liptinite", 3: "inertinite"}


def measure_stripes(names, widths):
    return composition(np.tile(np.repeat(list(names), widths), (12, 12)), names=names)


@pytest.mark.parametrize(
    "rows",
    [
        "Vitrinite,300|Liptinite,50|Inertinite,150|Subtotal,500",
        "Vitrinite,300|Liptinite,50|Sub-total reactives,350|Inertinite,150|Total points,500",
        "Total,500|Total vitrinite,300|Liptinite,50|Inertinite (total),150|,500",
        "Vitrinite,300|  Telinite,100|  Collotelinite,200|Liptinite,50|Inertinite,150",
        "Vitrinite,300|structured,100|smooth,200|Liptinite,50|Sporinite,50|Inertinite,150",
        "Telinite,100|Gelinite,200|Vitrinite total,300|Liptinite,50|Inertinite,150|Total,500",
        "Vitrinite,300|Telovitrinite,200|Telinite,50|Collotelinite,150|Detrovitrinite,100"
        "|Liptinite,50|Inertinite,150|Fusinite,150|Macrinite,0",
        "Vitrinite,|Telinite,100|Gelinite,200|Subtotal,300|Exinite,50|Fusinite,150|Total,500",
        "Telinite,100|Gelinite,200|Sporinite,50|Fusinite,100|Semifusinite,50",
        "Vitrinite,300|Liptinite,50|Inertinite,150|Pyrite,20|Dolomite,80|Epoxy,400",
        "Vitrinite,300|Liptinite,40|Resinite,10|Inertinite,150|Total,500",
    ],
)
def test_point_count_ignores_subtotals_sub_macerals_and_minerals(tmp_path, rows):
    count = read_count_text(tmp_path, "Maceral,Points\n" + rows.replace("|", "\n"))
    table = compare_point_count(measure_stripes(COAL, [60, 10, 30]), count)
    assert table["lab_percent"].to_dict() == {"vitrinite": 60, "liptinite": 10, "inertinite": 30}
    assert table["lab_points"].sum() == 500
    assert not table["differs"].any()


@pytest.mark.parametrize(
    "text",
    [
        "Maceral,Seam 1,Seam 2\nVitrinite,300,100\nInertinite,100,100\nTotal,400,200",
        "Maceral;Seam 1 (%);Seam 2 (%);Mean\nVitrinite;75,0;50,0;62,5\nInertinite;25,0;50,0;37,5",
        "Seam 1,Seam 2,Maceral\n3,1,Vitrinite\n1,1,Inertinite",
        "sample,class,points\n,,-\nSeam 1,Vitrinite,3\n,Inertinite,1\n"
        "Seam 2,Vitrinite,1\n,Inertinite,1\nTotal,,6",
        "Maceral,Seam 1 points,Seam 2 points\nVitrinite,300,100\nInertinite,100,100",
        ",Seam 1,,Seam 2,\nMaceral,Points,%,Points,%\nVitrinite,3,75,1,50\nInertinite,1,25,1,50",
        "Sample,Vitrinite,Inertinite,Total\nSeam 1,300,100,400\nSeam 2,100,100,200\nMean,2,1,3",
        "Sample: Seam 1\nMaceral,Points\nVitrinite,3\nInertinite,1\n\n"
        "Sample:,Seam 2\nMaceral,Points\nVitrinite,1\nInertinite,1",
        "sample,class,points\nSeam 1,Vitrinite,3\nSeam\xa01,Inertinite,1\n"
        "Seam\xa02\xa0,Vitrinite,1\nSEAM 2,Inertinite,1",
        "Sample,Group,Maceral,Points\nSeam 1,Vitrinite,,3\n,Inertinite,,1\n"
        "Seam 2,Reactive,Vitrinite,1\n,Inert,Inertinite,1",
    ],
)
def test_read_point_count_separates_specimens(tmp_path, text):
    assert read_count_text(tmp_path, text)[
        ["specimen", "class", "percent"]
    ].to_numpy().tolist() == [
        ["Seam 1", "Vitrinite", 75],
        ["Seam 1", "Inertinite", 25],
        ["Seam 2", "Vitrinite", 50],
        ["Seam 2", "Inertinite", 50],
    ]


def test_read_point_count_reads_workbook_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "count.xlsx") as writer:
        for name, fraction in ("A", 0.75), ("B", 0.5):
            table = {"Maceral": ["Vitrinite", "Inertinite"], "Vol. %": [fraction, 1 - fraction]}
            pd.DataFrame(table).to_excel(
                writer, sheet_name=name, startrow=2, startcol=1, index=False
            )
    count = read_point_count(tmp_path / "count.xlsx")
    assert count["percent"].tolist() == [75, 25, 50, 50]
    assert compare_point_count(MEASURED, count, "A")["differs"].tolist() == [False, False]
    assert compare_point_count(MEASURED, count, "B")["differs"].all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,points\nVitrinite,300\nTelinite,100\nInertinite,150", "line 2 gives Vitrinite"),
        ("class,points\nVitrinite,300\nInertinite,150\nSubtotal,400", "line 4 gives Subtotal"),
        ("class,points\nVitrinite,3\nTelinite,1\nGelinite,2\nFusinite,2\nSum,8", "counts both"),
        ("class,points,points\nVitrinite,3,4\nInertinite,1,2", "line 1 has several columns"),
        ("class,points\nVitrinite,300\nLiptinite,50", "no row for inertinite"),
        ("Sample: B\nclass,points\nVitrinite,6\nLiptinite,1\nInertinite,3", "of B, not of 'A'"),
    ],
)
def test_ambiguous_partial_or_foreign_count_is_rejected(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        compare_point_count(
            measure_stripes(COAL, [60, 10, 30]), read_count_text(tmp_path, text), "A"
        )


def test_compare_point_count_sums_measured_sub_macerals(tmp_path):
    measured = measure_stripes({1: "vitrinite", 2: "fusinite", 3: "macrinite"}, [60, 10, 30])
    table = compare_point_count(
        measured, read_count_text(tmp_path, "class,points\nVitrinite,3\nInertinite,2")
    )
    assert table["percent"].to_dict() == pytest.approx({"vitrinite": 60, "Inertinite": 40})
