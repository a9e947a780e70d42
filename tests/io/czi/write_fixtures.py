"""Write the CZI fixtures with Zeiss's own library, which needs Python 3.13 or older.

Run ``python write_fixtures.py`` in this directory, with pylibCZIrw and Pillow installed.
"""

import numpy as np


def write_fixtures():
    from PIL import Image
    from pylibCZIrw.czi import create_czi

    rgb = np.random.default_rng(0).integers(0, 256, (75, 90, 3), dtype=np.uint8)
    with create_czi("rgb_mosaic.czi", exist_ok=True) as file:
        for left in (0, 45):
            file.write(rgb[:, left : left + 45, ::-1].copy(), location=(left - 500, 20))
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)

    options = {"exist_ok": True, "compression_options": "zstd0:ExplicitLevel=9"}
    with create_czi("missing_tile.czi", **options) as file:
        for y, x in 32 * np.argwhere([[1, 1, 1], [1, 0, 1]]):
            file.write(np.zeros((32, 32, 1), np.uint8), location=(int(x) - 500, int(y) + 7))

    with create_czi("scenes.czi", **options) as file:
        for scene, z, channel in np.ndindex(2, 3, 2):
            pixels = np.full((20 + scene, 30, 1), 1000 + 100 * scene + 10 * z + channel, np.uint16)
            file.write(pixels, (100 * scene, 0), {"Z": z, "C": channel}, scene=scene)

    tile = np.full((50, 50, 1), 200, np.uint8)
    tile[:23] = 0
    with create_czi("unscanned_corner.czi", **options) as file:
        for location in (0, 0), (50, 0), (0, 50):
            file.write(tile, location=location)

    tile = np.array(Image.open("../../released/format_1/images/a.png"))[..., None]
    with create_czi("three_fields.czi", **options) as file:
        for location in (0, 0), (0, 96), (96, 96):
            file.write(tile, location=location)


if __name__ == "__main__":
    write_fixtures()
