"""The harness behind speed.py and time_to_return.py. It needs Linux."""
