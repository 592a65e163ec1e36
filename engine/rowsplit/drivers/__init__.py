"""Drivers: opencl, cuda and reference, behind the protocol in protocol.py. Only workers open them."""
