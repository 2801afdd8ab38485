# Catching Ctrl-C and the signal that asks for a dump. Python's own handlers would wait for the
# main thread, which in a job that hangs is usually blocked in C.

from libc.signal cimport SIG_DFL, SIG_IGN, SIGINT, SIGUSR1, SIGUSR2
from posix.signal cimport SA_RESTART, SA_SIGINFO, kill, sigaction, sigaction_t
from posix.unistd cimport getpid, sleep


cdef extern from "Python.h":
    """
    #define call_handler(action, number) (action)->sa_handler(number)
    """
    void call_handler(sigaction_t* action, int number) noexcept nogil
    bint PyGILState_Check() nogil


cdef sigaction_t ours, usual
cdef int caught_signal = 0
cdef int catching_pid = 0
cdef sigaction_t pythons  # for SIGINT
cdef int interrupts = 0


cdef void count_interrupt(int number) noexcept nogil:
    atomic_add(&interrupts, 1)
    call_handler(&pythons, number)


def count_interrupts():
    """Put our counter in front of the handler for SIGINT, which must be Python's the first time."""
    global pythons
    cdef sigaction_t present
    sigaction(SIGINT, NULL, &present)
    if present.sa_handler in (SIG_DFL, SIG_IGN) or present.sa_flags & SA_SIGINFO:
        return
    if pythons.sa_handler == NULL:
        pythons = present
    if present.sa_handler == pythons.sa_handler:  # any other may itself lead to ours
        present.sa_handler = count_interrupt
        sigaction(SIGINT, &present, NULL)


cdef bint is_fatal(int number) noexcept nogil:
    return usual.sa_handler == SIG_DFL and number != SIGUSR1 and number != SIGUSR2


cdef void note_signal(int number) noexcept nogil:
    if getpid() == catching_pid:
        swap_if(&caught_signal, 0, 1)
        # The process ends once it has dumped. Until then, a wait that the signal has cut short
        # must not return, or the rank would go on to the call that the dump should show it missed.
        if is_fatal(number) and not PyGILState_Check():
            sleep(2)
    else:  # A child, forked so recently that it still has this handler. No thread would answer.
        sigaction(number, &usual, NULL)
        kill(getpid(), number)


def catch_signal(int number):
    global catching_pid
    cdef sigaction_t present
    catching_pid = getpid()
    ours.sa_handler, ours.sa_flags = note_signal, SA_RESTART
    sigaction(number, NULL, &present)
    if present.sa_handler != ours.sa_handler:
        sigaction(number, &ours, &usual)


def signal_was_caught():
    return swap_if(&caught_signal, 1, 0)


def release_signal(int number, bint deliver):
    """Give the signal its usual effect from now on and, with `deliver`, once at once.

    The two that exist for such requests are not delivered if that would end the process.
    """
    cdef sigaction_t present
    if deliver and number in (SIGUSR1, SIGUSR2) and usual.sa_handler == SIG_DFL:
        return
    sigaction(number, NULL, &present)
    if present.sa_handler == ours.sa_handler:
        sigaction(number, &usual, NULL)
    if deliver:
        kill(getpid(), number)
