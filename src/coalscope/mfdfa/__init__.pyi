from .analysis import Spectrum as Spectrum
from .analysis import spectrum as spectrum
from .significance import surrogate_test as surrogate_test
from .significance import width_interval as width_interval
