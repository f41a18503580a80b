"""Splits the tensors that fit on no device, whatever they are and along whichever axis they allow.

choice       a sharding for each node that makes or reads a large value
halos        shardings of convolutions and pools by rows or columns of pixels
resharding   a value's pieces from those of another split, with no device holding it whole
"""
