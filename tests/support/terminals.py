"""The command line as a shell may start it. Each is a `main` for `jobs.start`."""

import os
import signal

from cineloom.tools import cli


def under_nohup(arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return cli.main(arguments)


def in_a_terminal(arguments):
    """The one that `TERMINAL` names. The system sends SIGHUP when its other end is closed."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.login_tty(os.open(os.environ["TERMINAL"], os.O_RDWR))
    return cli.main(arguments)


def into_a_closed_pipe(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    return cli.main(arguments)
