"""The ways in which workers can communicate."""

import enum


class CommunicationProtocol(enum.StrEnum):
    """How the workers of `fit` communicate. Its name, in any case, does as well.

    Attributes:
        SYNCHRONOUS: In lockstep, by collectives. Runs are repeatable.
        ASYNCHRONOUS: Threads share the model, and none waits for another.
        PARAMETER_SERVER: One owner holds the model, and workers pull from it and push to it.

    Examples:
        >>> import jaxdist
        >>> jaxdist.CommunicationProtocol("Parameter_Server")
        <CommunicationProtocol.PARAMETER_SERVER: 'parameter_server'>
    """

    SYNCHRONOUS = "synchronous"
    ASYNCHRONOUS = "asynchronous"
    PARAMETER_SERVER = "parameter_server"

    @classmethod
    def _missing_(cls, value: object) -> "CommunicationProtocol":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"protocol must be one of {[str(p) for p in cls]}, but got {value!r}.")
