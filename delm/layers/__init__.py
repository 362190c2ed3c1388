"""The layers of fitted models: immutable functions from a matrix of rows to another."""

from delm.layers.base import Chain, Extractor, Layer, Learnable, apply  # noqa: F401
from delm.layers.columns import Clip, Compress, TargetMeans
from delm.layers.convolution import Convolution
from delm.layers.dense import (
    Dense,
    LogitReadout,
    LogReadout,
    QuantileReadout,
    Radial,
    Ramps,
    Readout,
)
from delm.layers.effects import Effect, Offset
from delm.layers.evidence import Evidence
from delm.layers.lookup import Bins, Lookup
from delm.layers.output import LinearPart, Output  # noqa: F401
from delm.layers.pretrained import Pretrained
from delm.layers.recurrent import Recurrent
from delm.layers.rocket import Rocket
from delm.layers.scaling import NormalizeRows, Scale
from delm.layers.text import HashedText

# The only classes that a saved model can name.
KINDS: dict[str, type[Layer]] = {
    cls.kind: cls
    for cls in (
        Bins,
        Clip,
        Compress,
        Ramps,
        TargetMeans,
        Convolution,
        Dense,
        Effect,
        Evidence,
        HashedText,
        LinearPart,
        LogitReadout,
        LogReadout,
        Lookup,
        NormalizeRows,
        Offset,
        QuantileReadout,
        Radial,
        Readout,
        Pretrained,
        Recurrent,
        Rocket,
        Scale,
    )
}
