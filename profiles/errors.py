"""The one family of errors that people see. Each carries its exit status."""


class ServedeckError(Exception):
    """The base of all errors. Raised as it is, it means that a launch, a check or a measurement failed."""

    status = 1

    def __init__(self, problem: str, next_step: str = "") -> None:
        super().__init__(f"{problem}\n{next_step}".strip())
        self.problem = problem
        self.next_step = next_step


class InputError(ServedeckError):
    """Bad usage, or a file that cannot be used."""

    status = 2


class ExistsError(InputError):
    """A file that was to be made is there already."""


class UnreachableError(ServedeckError):
    """A node cannot be reached."""

    status = 3


class LoginError(UnreachableError):
    """A login was refused. It is never retried unasked, since that can lock an account."""


class RefusedError(ServedeckError):
    """The server is locked, busy or not servedeck's to change, or the connection is read-only."""

    status = 4


class InterruptError(ServedeckError):
    """The user pressed Ctrl-C, and the command has to say what state that left."""

    status = 130
