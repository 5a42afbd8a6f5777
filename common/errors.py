"""The errors that batchspool raises. Each message gives the cause and what to do next."""


class BatchspoolError(Exception):
    """Base class. The command line prints these without a traceback."""


class ConfigError(BatchspoolError, ValueError):
    """A setting or an argument is unknown, out of range or inconsistent."""


class CorpusError(BatchspoolError):
    """A corpus is missing, unreadable or too small."""


class ProviderError(BatchspoolError):
    """A provider raised, returned something that is not a batch, or is not reproducible."""


class NoOriginsError(ProviderError):
    """A provider cannot say where its rows come from."""


class ControlsError(BatchspoolError, ValueError):
    """The provider rejected the controls that a consumer sent."""


class StreamMismatchError(BatchspoolError):
    """The queue serves another stream than the one asked for."""


class QueueError(BatchspoolError):
    """The queue directory cannot be used."""


class QueueTimeoutError(QueueError, TimeoutError):
    """No producer was alive for `timeout_s`."""


class DamagedFileError(QueueError):
    """A file in the queue does not hold what its name promises."""


class ExampleError(ProviderError):
    """A dataset or its collator raised. The message has the example's index and the traceback."""
