"""Every error that bad input can cause."""


class TensmithError(Exception):
    """Base of every error that bad input causes."""


class ModelError(TensmithError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(ModelError):
    """The model is valid, but uses something that Tensmith does not compile."""


class InputError(TensmithError):
    """An array or option does not fit the model."""


class RunError(TensmithError):
    """The data made a run fail, as an index out of range does."""


class TargetError(TensmithError):
    """The target is unknown, or this machine cannot run its code."""


class ConfigError(TensmithError):
    """A config or Plan does not fit the kernel or graph that it was given to."""
