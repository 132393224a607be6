"""The package's exceptions. Each carries the exit code that the command gives for it."""

from __future__ import annotations

from typing import Any

OUT_OF_MEMORY = "the machine ran out of memory; earlier output is unchanged. Free some, or write one format at a time."


class ShapefixError(Exception):
    """Base class. The message names the cause and the next step."""

    exit_code = 3


class ValidationError(ShapefixError):
    """An artifact gave a wrong result, failed to run, or could not be checked."""

    exit_code = 1

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class BadInputError(ShapefixError):
    """Bad arguments or a bad input file."""

    exit_code = 2


class ConversionError(ShapefixError):
    """The model is valid, but it could not be rewritten or converted."""

    exit_code = 3


class InternalError(ConversionError):
    """A crash of this package or of a converter that it calls. The model is not to blame."""

    def __str__(self) -> str:
        return f"{self.args[0]}. This is a bug in onnxtf-shapefix: please report it, with the output of -v debug."


class WorkerError(Exception):
    """A call in a child process raised."""


class WorkerDiedError(WorkerError):
    """The child process crashed or hung."""


def brief(error: object, limit: int = 300) -> str:
    """A runtime's message on one line; they often append pages of stack."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
