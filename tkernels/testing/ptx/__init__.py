"""A PTX emulator for the CPU, as much of one as Triton's output for these kernels needs.

    parse.py       PTX text -> a flat list of instructions
    semantics.py   an instruction -> C code for the 32 lanes of a warp
    native.py      that C code -> functions in this process
    kernel.py      the list -> a table of those functions, and a launch of it
    machine.c      schedules the warps and counts their work
    memory.c       checks every access

The semantics follow NVIDIA's PTX manual, and have not been compared with a GPU.
"""
