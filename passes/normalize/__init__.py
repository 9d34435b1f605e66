"""Exact changes to a graph, in the order in which they run. All but the last come before the rules."""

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
    aliases,
    metadata_uses,
    drop_no_ops,
    out_of_place,
    join_writes,
    sink_offsets,
    join_slices,
    drop_padded_taps,
    real_tables,
]
