from . import experimental as experimental
from .arguments import AUTOTUNE as AUTOTUNE
from .dataset import (
    INFINITE_CARDINALITY as INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY as UNKNOWN_CARDINALITY,
    Dataset as Dataset,
)
from .iterators import (
    Iterator as Iterator,
    get_output_shapes as get_output_shapes,
    get_output_types as get_output_types,
    make_initializable_iterator as make_initializable_iterator,
    make_one_shot_iterator as make_one_shot_iterator,
)
from .lines import TextLineDataset as TextLineDataset
