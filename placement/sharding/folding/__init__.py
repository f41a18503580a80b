"""Like groups of devices are planned once.

Like groups that share a batch all run one program, on different rows and different pieces of the
variables. So a large run is sharded, fused and scheduled for its first group alone:

    fold      the first group's nodes, with an `Exchange` wherever the groups communicate
    schedule  as any other run. A message to another group passes through a *stand-in* device
    unfold    every group gets that program, and each stand-in's messages their real destinations

What a group must know of its own place is data, as XLA's partition id is, so all share the kernels.
"""
