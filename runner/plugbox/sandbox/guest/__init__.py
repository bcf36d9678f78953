"""The program that runs inside a sandbox, as its process 1.

The worker sends these modules over the stream, so they may use only the standard library of Python 3.9,
and each other by `from plugbox.sandbox.guest.NAME import …`. Every import here delays every start.
"""
