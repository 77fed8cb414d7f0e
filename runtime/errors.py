"""The errors that can arise once a program has been checked."""

from cgraph.grammar.diagnostics import Error


class WeightError(Error):
    """The weights cannot be read, or do not fit the program."""


class InputError(Error):
    """The arguments of a call do not fit the program. `line` and `column` locate a failed condition on sizes."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line, self.column = line, column


def input_error_at(line: int, complaint: str) -> InputError:
    """The error for values that an operation on a line of the program cannot take."""
    return InputError(f"on line {line}, {complaint}")


class DeviceError(Error):
    """The GPU, its driver or a CUDA library is missing or failed."""


class OutOfMemory(DeviceError):
    """An allocation on the GPU failed, and nothing was harmed."""
