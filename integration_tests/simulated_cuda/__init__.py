"""Two `cuda` cards for a CPU build of torch. docs/devices.md says what they do and do not show.

Nothing may import torch here: the library has to load first.
"""
