"""Takes the classes' gradients by separate passes."""

from floodingx_ext._probe.by_class import class_gradients
from floodingx_ext._probe.graph import leaves_of
from floodingx_ext._probe.probe import NoPairError, Probe, probe_accordance, try_loss
from floodingx_ext._probe.split import ClassGradients
