"""Run a command so that it changes no file and sends nothing, whatever language its programs are written in.

A seccomp filter stops each system call that names a file or an address, and a tracer decides what becomes of it. That
needs no privilege, and so works in a container too.

    sandbox.py    joins the parts, and lists what was held back
    launcher.py   puts the filter in place, and becomes the command
    syscalls.py   which calls are stopped, and where their arguments are
    tracer.py     follows the command's processes, and hands each stopped call on
    call.py       reads and rewrites one stopped call
    files.py      sends the calls on files to overlay.py, a view of the disk that keeps each change aside
    caches.py     says which new files are downloads, and so are kept
    network.py    says which connections may be made
"""
