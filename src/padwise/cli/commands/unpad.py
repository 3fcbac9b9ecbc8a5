"""`padwise unpad`."""

import signal
import sys
from typing import Annotated

from typer import Argument, Exit

from padwise.cli.libraries import users_environment
from padwise.cli.options import say

_SAW_NO_BATCH = (
    "no unpadded model ran a batch. If the command trains one, see that its Python is given PYTHONPATH, and none of "
    "-I, -E and -S."
)


def unpad(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What you run, such as trl dpo ...")],
) -> None:
    """Run a command to its end with each model that it loads unpadded, and print what that saved.

    The script is not edited. Its Python needs padwise. A model that unpad refuses runs as it did. Signals and the exit
    status are passed on.
    """
    from padwise.jobs.unpadded_command.process import run_unpadded

    status, savings, has_refusals = run_unpadded(command, users_environment())
    for model, saved in savings.items():
        say(f"{model}: {saved}")
    if not savings and not has_refusals and not status:
        say(_SAW_NO_BATCH)
    if status < 0:  # End in the same way, since a shell or a scheduler tells a signal from a status.
        sys.stderr.flush()
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise Exit(status if status >= 0 else 128 - status)
