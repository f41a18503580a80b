"""Products, convolutions and attention for GPUs, written on a small tile IR.

scalars, layouts   index arithmetic, and where a tile's elements lie in registers and local memory
instructions       each vendor's matrix instruction, as data
ir, render         the statements, and the OpenCL C for them
tiling, streams    how a work-group shares a product, and its main loop
tiles              which tile suits a problem
matrices, tiled    where the operands of products and convolutions lie, and their one kernel
"""
