"""Every argument of every analysis, with its type, default, range and help. Each analysis has a module here.

The Python calls take their keywords from these classes, and the commands their flags. A class whose name ends in
`Arguments` adds one call's inputs to options that several calls share. Nothing here imports torch, so that `--help`
is instant.
"""
