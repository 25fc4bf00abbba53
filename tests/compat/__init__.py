"""What the releases promised: the uses that their manuals show, and the files that they wrote.

v0_1.py, v0_2.py and v0_3.py list each release's calls, and the folder named after its commit holds what they gave.
These tests use only what docs/formats.md calls public. They fail when something is removed or changed, and let
additions through.
"""
