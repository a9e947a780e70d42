from .arrays import segment_array as segment_array
from .directories import segment_files as segment_files
from .files import segment_file as segment_file
from .stitching import StitchResult as StitchResult
from .stitching import stitch_tiles as stitch_tiles
