import numpy as np
import pandas as pd
import pytest
import tifffile

from coalscope import datasets, io, load

REFLECTANCES = [0, 0.59, 0.9, 1.72]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, run_command):
    """A calibration, and two fields each of coals of 0.8% and 1.2%."""
    root, standards = tmp_path_factory.mktemp("lab"), []
    for value, image in zip(REFLECTANCES, datasets.Camera().standards(REFLECTANCES), strict=True):
        tifffile.imwrite(root / f"{value}.tif", np.asarray(image))
        standards += ["--standard", f"{value}={root / str(value)}.tif"]
    assert "1.720" in run_command("calibrate", *standards, "-o", root / "cal").stdout
    (root / "fields").mkdir()
    for seed, (name, value) in enumerate({"a1": 0.8, "a2": 0.8, "b1": 1.2, "b2": 1.2}.items()):
        image, mask = datasets.make_coal_section(reflectance=value, random_state=seed)
        tifffile.imwrite(root / f"fields/{name}.tif", np.asarray(image))
        io.write_mask(root / f"fields/{name}_mask.png", mask)
    return root


def test_report_gives_reflectance_per_specimen(run_command, working_directory):
    (working_directory / "lab.toml").write_text('laboratory = "The lab"\nsample = "none"')
    options = "--settings lab.toml --sample S4 --specimen A=a* --specimen B=b* --no-appendix"
    run_command("report", "fields", "--calibration", "cal", "-o", "out", *options.split())
    table = pd.read_csv("out/reflectance.csv", index_col="specimen")
    assert table["mean"].to_dict() == pytest.approx({"A": 0.8, "B": 1.2}, abs=0.04)
    assert table["readings"].sum() == len(pd.read_csv("out/readings.csv"))
    assert pd.read_csv("out/comparison.csv")["difference"][0] == pytest.approx(0.4, abs=0.05)
    page = (working_directory / "out/report.html").read_text("utf-8")
    assert all(text in page for text in ("The lab", "S4", "bituminous B", "Calibrated on"))
    assert "Appendix" not in page


def test_report_requires_images_for_reflectance(run_command, working_directory):
    result = run_command(
        "report", "fields/a1_mask.png", "--calibration", "cal", "-o", "out", status=1
    )
    assert "--images" in result.stderr and not (working_directory / "out").exists()


def test_calibrate_check_stores_the_drift(run_command, working_directory):
    run_command("calibrate", "--standard", "0,9%=0.9.tif", "--check", "cal")
    tifffile.imwrite("later.tif", np.uint8(0.95 * tifffile.imread("0.9.tif")))
    result = run_command("calibrate", "--standard", "0.9=later.tif", "--check", "cal", status=1)
    assert "drift" in result.stdout and "later.tif no longer reads true" in result.stderr
    calibration = load("cal")
    assert calibration.drift_checks_["ok"].tolist() == [True, False]
    assert "A later check failed" in calibration.describe()
    assert "/" not in "".join(calibration.standards_["standard"])
