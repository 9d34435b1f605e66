"""The passes that change a graph without changing its results, in the order in which they run."""

from rewriter.extend import Pass, Stage

from .aliases import aliases
from .drop_no_ops import drop_no_ops
from .drop_padded_taps import drop_padded_taps
from .join_slices import join_slices
from .join_writes import join_writes
from .metadata_uses import metadata_uses
from .out_of_place import out_of_place
from .real_tables import real_tables
from .sink_offsets import sink_offsets

PASSES = [
    Pass("aliases", Stage.NORMALIZE, aliases),
    Pass("metadata_uses", Stage.NORMALIZE, metadata_uses),
    Pass("drop_no_ops", Stage.NORMALIZE, drop_no_ops),
    Pass("out_of_place", Stage.NORMALIZE, out_of_place),
    Pass("join_writes", Stage.NORMALIZE, join_writes),
    Pass("sink_offsets", Stage.NORMALIZE, sink_offsets),
    Pass("join_slices", Stage.NORMALIZE, join_slices),
    Pass("drop_padded_taps", Stage.NORMALIZE, drop_padded_taps),
    Pass("real_tables", Stage.FUSE, real_tables),
]
