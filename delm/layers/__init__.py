"""The pieces that fitted models are made of."""

from delm.layers.base import Chain, Layer, apply
from delm.layers.columns import Compress, TargetMeans
from delm.layers.convolution import Convolution
from delm.layers.dense import Dense, LogReadout, Radial, Ramps, Readout
from delm.layers.evidence import Evidence
from delm.layers.recurrent import Recurrent
from delm.layers.scaling import NormalizeRows, Scale

# The only classes that a saved model can name.
KINDS: dict[str, type[Layer]] = {
    cls.kind: cls
    for cls in (
        Compress,
        Ramps,
        TargetMeans,
        Convolution,
        Dense,
        Evidence,
        LogReadout,
        NormalizeRows,
        Radial,
        Readout,
        Recurrent,
        Scale,
    )
}

__all__ = [
    "KINDS",
    "Chain",
    "Compress",
    "Convolution",
    "Dense",
    "Evidence",
    "Layer",
    "LogReadout",
    "NormalizeRows",
    "Radial",
    "Ramps",
    "Readout",
    "Recurrent",
    "Scale",
    "TargetMeans",
    "apply",
]
