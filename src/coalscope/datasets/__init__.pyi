from .fractals import cascade_hurst as cascade_hurst
from .fractals import make_brownian_relief as make_brownian_relief
from .fractals import make_cascade as make_cascade
from .inertinite import make_inertinite as make_inertinite
from .photographs import load_texture_patches as load_texture_patches
